"""Where things are in a run's folder, and the settings that mark it as one."""

import hashlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from menndl.data.readers.archives import UNPACKED_PREFIX
from menndl.errors import MenndlError
from menndl.genome.genes import SIMPLE
from menndl.settings import Settings
from menndl.store.files import FORMAT_VERSION, replacing, require_known_version
from menndl.store.trial import BAG_FOLDS

# The kind of output that a page is.
REPORT = "a report"
_OWN_FILES = ("data.h5", "model.h5", f"{SIMPLE}.h5", "journal.jsonl", "audit.json")
_OWN_NAMES = (*_OWN_FILES, "networks", "checkpoints", "cache", "backbones")
_SECONDS_TO_WRITE_A_NOTE = 60
_NETWORK_FILE = re.compile(r"([0-9a-f]+-[0-9]+)\.h5")


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def data(self) -> Path:
        return self.folder / "data.h5"

    @property
    def model(self) -> Path:
        return self.folder / "model.h5"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def audit(self) -> Path:
        return self.folder / "audit.json"

    @property
    def journal(self) -> Path:
        return self.folder / "journal.jsonl"

    @property
    def settings_file(self) -> Path:
        return self.folder / "settings.json"

    @property
    def networks(self) -> Path:
        return self.folder / "networks"

    @property
    def features(self) -> Path:
        return self.folder / "cache" / "features"

    def backbones(self) -> list[Path]:
        return sorted(self.folder.glob("backbones/*.h5"))

    def cache(self, split: str) -> Path:
        return self.folder / "cache" / f"{split}.npy"

    def checkpoint(self, network_id: str) -> Path:
        return self.folder / "checkpoints" / f"{network_id}.h5"

    def checkpoints(self, network_id: str) -> list[Path]:
        """Locate a training's checkpoint, and then those of a bag's further folds, and last that of a refit."""
        later = (*range(2, BAG_FOLDS + 1), "refit")
        return [self.checkpoint(network_id), *(self.checkpoint(f"{network_id}.{each}") for each in later)]

    def network(self, network_id: str) -> Path:
        """Locate a network's file. There are a thousand to a folder, and the simple model's lies apart."""
        if network_id == SIMPLE:
            return self.folder / f"{SIMPLE}.h5"
        return self.folder / f"networks/{_shard(network_id)}/{network_id}.h5"

    def stored_networks(self) -> dict[str, int]:
        """Map each network's id to the size of its file."""
        sizes = {SIMPLE: simple.stat().st_size} if (simple := self.network(SIMPLE)).is_file() else {}
        for shard in filter(Path.is_dir, self.folder.glob("networks/*")):
            for entry in os.scandir(shard):
                if (name := _NETWORK_FILE.fullmatch(entry.name)) and _shard(name[1]) == shard.name:
                    with suppress(FileNotFoundError):
                        sizes[name[1]] = entry.stat().st_size
        return sizes

    def remove_leftovers(self, finished: Container[str]) -> None:
        """Remove half-written files, and the checkpoints of trainings that are over."""
        stale = [path for path in self.folder.glob("checkpoints/*.h5") if path.name.partition(".")[0] in finished]
        for folder in ("networks/*/", "checkpoints/", "cache/", "cache/features/*/", "backbones/", ""):
            stale += self.folder.glob(f"{folder}.[!.]*.????????.tmp")
        stale += self.features.glob("*/*.begun")
        # A rival master may be writing its note at this moment.
        for note in self.folder.glob("..master-*.tmp"):
            with suppress(FileNotFoundError):
                stale += [note] if time.time() - note.stat().st_mtime > _SECONDS_TO_WRITE_A_NOTE else []
        for unpacked in self.folder.glob(f"{UNPACKED_PREFIX}*"):
            shutil.rmtree(unpacked, ignore_errors=True)
        for path in stale:
            path.unlink(missing_ok=True)

    def exists(self) -> bool:
        return self.settings_file.is_file()

    def read_settings(self) -> Settings:
        # Imported here because the other migrations need a `Run`.
        from menndl.store.migrations import as_begun

        if not self.exists():
            raise MenndlError(f"{self.folder} is not a run. Give the folder that was --out for `fit` or `search`.")
        try:
            stored = json.loads(self.settings_file.read_bytes())
            require_known_version(stored["format_version"], self.settings_file)
            settings = stored["settings"]
            if stored.get("crc32", checksum := _checksum(settings)) != checksum:
                raise MenndlError(
                    f"{self.settings_file} is damaged, or was edited: it does not match its checksum. Restore it. "
                    "If you are sure that its values are right, remove its `crc32`."
                )
            return Settings.model_validate(as_begun(settings))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise MenndlError(f"{self.settings_file} is damaged, or is not menndl's. Use another folder.") from None

    def require_room(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise MenndlError(f"{self.folder} is a file. Give a folder for --out.")
        if taken := [name for name in _OWN_NAMES if (self.folder / name).exists()]:
            raise MenndlError(f"{self.folder} is not a run, and already holds {', '.join(taken)}. Use another --out.")

    def create(self, settings: Settings) -> None:
        with replacing(self.settings_file) as path:
            stored = {"format_version": FORMAT_VERSION, "settings": settings.model_dump(mode="json")}
            stored["crc32"] = _checksum(stored["settings"])
            path.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def _checksum(settings: object) -> str:
    return f"{zlib.crc32(json.dumps(settings, sort_keys=True).encode()):08x}"


def network_id(settings: Settings, number: int) -> str:
    """Name a network. The prefix tells runs apart in a pool, and is the same when a seeded run is repeated."""
    return f"{hashlib.sha256(f'{settings.protocol} {settings.seed}'.encode()).hexdigest()[:6]}-{number:06d}"


def network_number(network_id: str) -> int:
    return -1 if network_id == SIMPLE else int(network_id.rpartition("-")[2])


def _shard(network_id: str) -> str:
    return network_id.rpartition("-")[2][:-3]


def run_holding(network_file: Path, runs: Iterable[Run]) -> Run:
    return next(run for run in runs if run.network(network_file.stem) == network_file)
