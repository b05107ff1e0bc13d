"""A run's one copy of some pretrained weights, on which its networks' files draw."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from menndl.errors import DamagedFileError
from menndl.genome.backbones import Backbone
from menndl.store.files import Arrays, from_json, read_arrays, reading_hdf5, to_json, write_arrays, writing_hdf5

_REMEDY = "Repeat the run's `search` or `fit` command to restore it."


@dataclass(frozen=True)
class Origin:
    """Where pretrained weights came from. `sha256` is that of the publisher's file."""

    source: str
    licence: str
    sha256: str


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    sha256: str
    weights: Arrays

    @property
    def origin(self) -> Origin:
        return Origin(self.backbone.source, self.backbone.licence, self.sha256)


def file_name_for(source: str) -> str:
    return re.sub(r"[^\w.-]", "--", source, flags=re.ASCII)


def backbone_path(run_folder: Path, source: str) -> Path:
    return run_folder / "backbones" / f"{file_name_for(source)}.h5"


def write_backbone(run_folder: Path, pretrained: Pretrained) -> None:
    with writing_hdf5(backbone_path(run_folder, pretrained.backbone.source)) as file:
        file.attrs.update(backbone=to_json(pretrained.backbone), sha256=pretrained.sha256)
        write_arrays(file, "weights", pretrained.weights)


def read_backbone(path: Path) -> Pretrained:
    """Read a backbone. The latest few are kept in memory, so that all the networks on one share its arrays."""
    if not path.is_file():
        raise DamagedFileError(f"The pretrained weights {path} are gone. {_REMEDY}", path)
    status = path.stat()
    return _read(path.resolve(), status.st_mtime_ns, status.st_size)


@lru_cache(3)
def _read(path: Path, changed_at: int, size: int) -> Pretrained:
    try:
        with reading_hdf5(path, "backbone file") as file:
            backbone = from_json(Backbone, file.attrs["backbone"])
            return Pretrained(backbone, file.attrs["sha256"], read_arrays(file["weights"]))
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} {_REMEDY}", path) from None
