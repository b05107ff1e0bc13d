"""One trained network, in one HDF5 file."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np

from menndl.data.dataset import Manifest
from menndl.errors import DamagedFileError, MenndlError
from menndl.genome.expression import describe
from menndl.graph.graph import Graph
from menndl.store.backbone_file import Origin, backbone_path, read_backbone
from menndl.store.checksums import checksum_of
from menndl.store.files import (
    FORMAT_VERSION,
    Arrays,
    from_json,
    read_arrays,
    reading_hdf5,
    to_json,
    write_arrays,
    write_task,
    writing_hdf5,
)
from menndl.store.trial import Candidate, Pace, Success, Trial

_LARGEST_CHECKED_WHOLE = 2**22
# A network that has learnt from the validation examples stores its own logits for this many, as `check`.
CHECKED_EXAMPLES = 16


@dataclass(frozen=True)
class TrainedNetwork:
    """What a training leaves. `learning_curve` has a row of (step, mean training loss) for each epoch.

    With an `origin`, the `weights` leave out those that are as in the run's copy of that backbone.
    """

    graph: Graph
    weights: Arrays
    logits: Arrays
    validation_indices: np.ndarray
    learning_curve: np.ndarray
    flipped: bool
    origin: Origin | None = None
    # Whether each flip, turn or shift that needed a check on validation was then used.
    symmetries: Mapping[str, bool] = field(default_factory=dict)
    method: str = ""
    cut_short: tuple[int, int] | None = None
    pace: Pace | None = None


def write_network(path: Path, candidate: Candidate, trial: Trial, trained: TrainedNetwork, data: Manifest) -> None:
    assert isinstance(trial.outcome, Success)
    with writing_hdf5(path) as file:
        # `candidate` and `trial` rebuild the journal. The plain attributes repeat them for readers with h5py alone.
        file.attrs.update(
            candidate=to_json(candidate),
            trial=to_json(trial),
            graph=to_json(trained.graph),
            id=candidate.id,
            genome=candidate.genome.to_json(),
            description=describe(candidate.genome),
            fitness=trial.outcome.fitness,
            role=candidate.role,
            training_id=candidate.training_id,
            cumulative_steps=trial.outcome.cumulative_steps,
            parents=" ".join(candidate.parents),
            mutations=json.dumps(candidate.mutations),
            seed=candidate.seed,
            parameters=trial.outcome.cost.parameters,
            macs=trial.outcome.cost.macs,
            seconds=trial.seconds,
            host=trial.host,
            stopped_early=trial.outcome.stopped_early,
            cut_short=bool(trial.outcome.cut_short),
            flipped=trained.flipped,
            symmetries=json.dumps(trained.symmetries),
        )
        if trained.origin:
            file.attrs["pretrained"] = origins_json([trained.origin])
        write_task(file, data.preprocessing, data.task, data.description)
        write_arrays(file, "weights", trained.weights)
        write_arrays(file, "logits", trained.logits)
        for split, logits in trained.logits.items():
            file["logits"][split].attrs["crc32"] = checksum_of(logits)
        file["validation_indices"] = trained.validation_indices
        file["learning_curve"] = trained.learning_curve


def read_record(path: Path) -> tuple[Candidate, Trial]:
    with reading_hdf5(path, "network file") as file:
        return from_json(Candidate, file.attrs["candidate"]), from_json(Trial, file.attrs["trial"])


def stored_trial(path: Path, candidate: Candidate) -> Trial | None:
    """Give the trial in a network's file, if that is there, sound, and this very candidate's."""
    with suppress(DamagedFileError):
        if path.is_file() and (record := read_record(path))[0] == candidate:
            return replace(record[1], file_bytes=path.stat().st_size)
    return None


def read_logits(path: Path, split: str) -> np.ndarray:
    """Read logits. They have a checksum of their own, so that a large file's weights need not be read for them."""
    small = path.is_file() and path.stat().st_size < _LARGEST_CHECKED_WHOLE
    with reading_hdf5(path, "network file", check=small) as file:
        logits = (stored := file["logits"][split])[:]
        if "crc32" in stored.attrs and stored.attrs["crc32"] != checksum_of(logits):
            raise DamagedFileError(f"{path} is damaged: its logits do not match their checksum.", path)
        return logits


def has_test_logits(path: Path) -> bool:
    with reading_hdf5(path, "network file", check=False) as file:
        return "test" in file["logits"]


def add_test_logits(path: Path, logits: np.ndarray) -> None:
    """Rewrite a network's file with its logits for the test set."""
    with writing_hdf5(path) as tested, reading_hdf5(path, "network file") as untested:
        tested.attrs.update(untested.attrs, format_version=FORMAT_VERSION)
        for name in untested:
            untested.copy(name, tested)
        # Another command may have added them meanwhile.
        if "test" not in tested["logits"]:
            tested["logits/test"] = logits
            tested["logits/test"].attrs["crc32"] = checksum_of(logits)


def read_validation_indices(path: Path) -> np.ndarray:
    with reading_hdf5(path, "network file") as file:
        return file["validation_indices"][:]


def was_flipped(path: Path) -> bool:
    with reading_hdf5(path, "network file") as file:
        return bool(file.attrs["flipped"])


def read_augmentation_verdicts(path: Path) -> dict[str, bool]:
    """Tell, for each flip, turn and shift that needed a check on validation, whether a training used it."""
    with reading_hdf5(path, "network file", check=False) as file:
        return json.loads(file.attrs.get("symmetries", "{}")) | {"flip": bool(file.attrs["flipped"])}


def was_refitted(path: Path) -> bool:
    """Tell whether a network went on to learn from the validation images, once its logits for them were stored."""
    with reading_hdf5(path, "network file", check=False) as file:
        return "check" in file["logits"]


def has_weights(path: Path) -> bool:
    with reading_hdf5(path, "network file") as file:
        return "weights_dropped" not in file.attrs


def weights_in(network: h5py.Group) -> Arrays:
    if "weights_dropped" in network.attrs:
        raise MenndlError(f"The weights of {network.file.filename} were dropped to keep within --disk. Use another.")
    weights = read_arrays(network["weights"])
    return {**_shared_weights(network), **weights} if "pretrained" in network.attrs else weights


def _shared_weights(network: h5py.File) -> Arrays:
    (origin,), path = origins_in(network), Path(network.filename)
    run_folder = path.absolute().parent.parent.parent
    if not (run_folder / "settings.json").exists():
        raise MenndlError(
            f"{path} shares the weights of {origin.source} with its run, and does not open outside it. "
            f"To take it away, use `menndl ensemble RUN --network {network.attrs['id']} --out MODEL.h5`."
        )
    pretrained = read_backbone(shared := backbone_path(run_folder, origin.source))
    if pretrained.sha256 != origin.sha256:
        raise DamagedFileError(f"{path} was made with other weights of {origin.source} than those in {shared}.", path)
    nodes = {node.name for node in from_json(Graph, network.attrs["graph"]).nodes}
    return {name: array for name, array in pretrained.weights.items() if name.partition(".")[0] in nodes}


def origins_in(file: h5py.File) -> tuple[Origin, ...]:
    return from_json(tuple[Origin, ...], file.attrs.get("pretrained", "[]"))


def origins_json(origins: Iterable[Origin]) -> str:
    return json.dumps([vars(each) for each in dict.fromkeys(origins)])


def read_weights(path: Path) -> Arrays:
    with reading_hdf5(path, "network file") as file:
        return weights_in(file)


def drop_weights(path: Path) -> int:
    """Rewrite a network's file without its weights, and return its new size."""
    with writing_hdf5(path) as weightless, reading_hdf5(path, "network file") as whole:
        weightless.attrs.update(whole.attrs, format_version=FORMAT_VERSION, weights_dropped=True)
        for name in whole.keys() - {"weights"}:
            whole.copy(name, weightless)
    return path.stat().st_size
