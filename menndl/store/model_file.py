"""A model to take away: graphs, weights, preprocessing and how to combine. A network file reads as one, too."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from menndl.data.description import Description
from menndl.errors import MenndlError
from menndl.graph.graph import Graph
from menndl.store.backbone_file import Origin
from menndl.store.checksums import file_matches
from menndl.store.files import (
    Arrays,
    from_json,
    read_arrays,
    read_task,
    reading_hdf5,
    to_json,
    write_arrays,
    write_task,
    writing_hdf5,
)
from menndl.store.network_file import origins_in, origins_json, weights_in
from menndl.store.outputs import keep_under_another_name
from menndl.store.run import Run
from menndl.task import Task
from menndl.task.answers import Mixture
from menndl.task.inputs import Preprocessing


@dataclass(frozen=True)
class Familiarity:
    """The spread of the training images' features, by which to tell unfamiliar input.

    The features are the outputs of a `member`'s `nodes`. `arrays` are as `training.familiarity` makes them.
    """

    member: int
    nodes: tuple[str, ...]
    arrays: Arrays


@dataclass(frozen=True)
class Member:
    id: str
    graph: Graph
    weights: Arrays


@dataclass(frozen=True)
class StoredModel:
    preprocessing: Preprocessing
    task: Task
    members: tuple[Member, ...]
    mixture: Mixture
    # A Supermodel's skill selection: its settings, and its arrays under `masks`.
    selection: Mapping[str, Any] | None = None
    pretrained: tuple[Origin, ...] = ()
    familiarity: Familiarity | None = None
    description: Description | None = None
    # A Bloom filter of the training examples, as `store.seen` makes it.
    seen: np.ndarray | None = None


def require_replaceable(path: Path) -> None:
    """Refuse to overwrite anything but an earlier model that is as it was written."""
    folder = next((each for each in path.resolve().parents if each.exists()), path)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise MenndlError(f"Cannot write {path}: {folder} is not a folder that you may write to. Give another --out.")
    if not path.exists() or _is_an_unchanged_model(path) or _is_a_runs_model(path):
        return
    raise MenndlError(
        f"{path} exists, and is not a model, or is a damaged or an edited one. Remove it, or give another --out."
    )


def _is_an_unchanged_model(path: Path) -> bool:
    with suppress(OSError, RuntimeError, KeyError):
        if file_matches(path) is not False:
            with h5py.File(path, "r", locking=False) as file:
                return "members" in file and "format_version" in file.attrs
    return False


def _is_a_runs_model(path: Path) -> bool:
    run = Run(path.parent)
    return path.is_file() and run.exists() and path == run.model


@contextmanager
def _writing_model(path: Path) -> Iterator[h5py.File]:
    """Write a model. A run always gets its new one, so a damaged or edited file in that place is kept beside it."""
    with writing_hdf5(path, sweep=True) as model:
        yield model
        require_replaceable(path)
        if path.exists() and not _is_an_unchanged_model(path):
            keep_under_another_name(path)


def write_model(
    path: Path,
    networks: Sequence[Path],
    mixture: Mixture,
    familiarity: Familiarity | None = None,
    seen: np.ndarray | None = None,
) -> None:
    with _writing_model(path) as model:
        _write_calibration(model, mixture, familiarity, seen)
        origins, written = list[Origin](), list[tuple[Arrays, h5py.Group]]()
        described: Description | None = None
        for position, source in enumerate(networks):
            member = model.create_group(f"members/{position}")
            with reading_hdf5(source, "network file") as network:
                attributes = {name: network.attrs[name] for name in ("id", "graph", "description")}
                (preprocessing, task, description), weights = read_task(network), weights_in(network)
                origins += origins_in(network)
                # Of pooled runs, one may be an earlier release's, which has none.
                described = described or description
            write_task(model, preprocessing, task, described)
            member.attrs.update(attributes)
            written.append((weights, _write_once(member, weights, written)))
        if origins:
            model.attrs["pretrained"] = origins_json(origins)


def _write_calibration(
    model: h5py.File, mixture: Mixture, familiarity: Familiarity | None, seen: np.ndarray | None
) -> None:
    model.update({} if seen is None else {"seen": seen})
    model.attrs.update(vars(mixture) | {"cutoffs": json.dumps(mixture.cutoffs)})
    if familiarity:
        write_arrays(model, "familiarity", familiarity.arrays)
        model["familiarity"].attrs.update(member=familiarity.member, nodes=json.dumps(familiarity.nodes))


def _write_once(member: h5py.Group, weights: Arrays, earlier: Sequence[tuple[Arrays, h5py.Group]]) -> h5py.Group:
    """Write a member's weights. Those of a frozen trunk that an earlier member has become hard links to its."""
    group = member.create_group("weights")
    for name, array in weights.items():
        group[name] = next((stored[name] for arrays, stored in earlier if arrays.get(name) is array), array)
    return group


def write_supermodel(path: Path, stored: StoredModel, description: str) -> None:
    (network,) = stored.members
    with _writing_model(path) as model:
        _write_calibration(model, stored.mixture, stored.familiarity, stored.seen)
        write_task(model, stored.preprocessing, stored.task, stored.description)
        if stored.pretrained:
            model.attrs["pretrained"] = origins_json(stored.pretrained)
        member = model.create_group("members/0")
        member.attrs.update(id=network.id, graph=to_json(network.graph), description=description)
        write_arrays(member, "weights", network.weights)
        if stored.selection:
            settings, group = dict(stored.selection), model.create_group("selection")
            write_arrays(group, "masks", settings.pop("masks"))
            group.attrs.update(settings)


def member_ids(path: Path) -> list[str]:
    with reading_hdf5(path, "model file") as file:
        return [group.attrs["id"] for group in _members(file)]


def read_mixture(path: Path) -> Mixture:
    with reading_hdf5(path, "model file") as file:
        return _mixture(file)


def _members(file: h5py.File) -> list[h5py.Group]:
    return [file[f"members/{position}"] for position in range(len(file["members"]))] if "members" in file else [file]


def _mixture(file: h5py.File) -> Mixture:
    if "members" not in file:
        return Mixture()
    weights, cutoffs = tuple(file.attrs["weights"].tolist()), json.loads(file.attrs.get("cutoffs", "{}"))
    return Mixture(weights, file.attrs["combine"], float(file.attrs["temperature"]), cutoffs)


def read_model(path: Path) -> StoredModel:
    with reading_hdf5(path, "model file") as file:
        groups, mixture = _members(file), _mixture(file)
        members = tuple(
            Member(group.attrs["id"], from_json(Graph, group.attrs["graph"]), weights_in(group)) for group in groups
        )
        selection = None
        if group := file.get("selection"):
            selection = {key: value.item() for key, value in group.attrs.items()} | {
                "masks": read_arrays(group["masks"])
            }
        familiarity = None
        if group := file.get("familiarity"):
            nodes = tuple(json.loads(group.attrs["nodes"]))
            familiarity = Familiarity(int(group.attrs["member"]), nodes, read_arrays(group))
        preprocessing, task, description = read_task(file)
        origins, seen = origins_in(file), file["seen"][:] if "seen" in file else None
        return StoredModel(preprocessing, task, members, mixture, selection, origins, familiarity, description, seen)
