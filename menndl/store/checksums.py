"""Checksums for HDF5 files, arrays and lines of JSON. They find damage, and are no defence against forgery."""

import re
import zlib
from pathlib import Path

import numpy as np

# HDF5 leaves this much at the start of a file to its writer, and every HDF5 reader skips it.
USER_BLOCK_BYTES = 512
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHUNK_BYTES = 2**22
_LINE_ENDING, _LINE_ENDING_BYTES = re.compile(rb',"crc32":"(.{8})"}', re.DOTALL), 20


def user_block(checksum: int) -> bytes:
    return f"menndl crc32 {checksum:08x}\n".encode().ljust(USER_BLOCK_BYTES, b"\0")


def write_checksummed(path: Path, image: memoryview) -> None:
    """Write the image of an HDF5 file, with a checksum of all the rest in its user block."""
    with path.open("wb") as file:
        file.write(user_block(zlib.crc32(image[USER_BLOCK_BYTES:])))
        file.write(image[USER_BLOCK_BYTES:])


def file_matches(path: Path) -> bool | None:
    """Tell whether an HDF5 file matches its checksum, or give None if it has none."""
    with path.open("rb") as file:
        block, checksum = file.read(USER_BLOCK_BYTES), 0
        if block.startswith(_HDF5_SIGNATURE) or not (block.startswith(b"menndl") or b"crc32" in block):
            return None
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return block == user_block(checksum)


def checksum_of(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def checksummed_line(json_object: bytes) -> bytes:
    """Add a last key to a JSON object, with a checksum of the text before it."""
    return b'%s,"crc32":"%08x"}\n' % (json_object[:-1], zlib.crc32(json_object[:-1]))


def line_matches(line: bytes) -> bool | None:
    """Tell whether a line matches its checksum, or give None if it has none."""
    line = line.rstrip()
    if not (ending := _LINE_ENDING.fullmatch(line[-_LINE_ENDING_BYTES:])):
        return None
    return ending[1] == b"%08x" % zlib.crc32(line[:-_LINE_ENDING_BYTES])
