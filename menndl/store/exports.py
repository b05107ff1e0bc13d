"""Tell an exported model of menndl's from any other file."""

import zipfile
from contextlib import suppress
from pathlib import Path

from menndl.errors import MenndlError

# Every release has put this among an export's metadata.
_MARK = "class_names"


def require_replaceable_export(out: Path) -> None:
    """Refuse to overwrite anything but an earlier export."""
    # Imported here because it takes half a second.
    import onnx
    from google.protobuf.message import DecodeError

    if not out.exists():
        return
    with suppress(OSError, DecodeError, zipfile.BadZipFile):
        if out.suffix.lower() == ".onnx":
            names = [each.key for each in onnx.load_model_from_string(out.read_bytes()).metadata_props]
        else:
            with zipfile.ZipFile(out) as archive:
                names = [name.rpartition("/")[2] for name in archive.namelist()]
        if _MARK in names:
            return
    raise MenndlError(f"{out} exists, and is not a model that menndl exported. Move it, or give another --out.")
