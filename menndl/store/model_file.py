"""A model to take away: graphs, weights, preprocessing and how to combine. A network file reads as one, too."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py

from menndl.data.dataset import Preprocessing
from menndl.errors import MenndlError
from menndl.graph.graph import Graph
from menndl.store.codec import from_json
from menndl.store.files import Arrays, read_arrays, reading_hdf5, write_arrays, writing_hdf5


@dataclass(frozen=True)
class Mixture:
    weights: tuple[float, ...] = (1.0,)
    combine: str = "softmax"
    temperature: float = 1.0


@dataclass(frozen=True)
class Member:
    id: str
    graph: Graph
    weights: Arrays


@dataclass(frozen=True)
class StoredModel:
    preprocessing: Preprocessing
    members: tuple[Member, ...]
    mixture: Mixture


def require_replaceable(path: Path) -> None:
    """An earlier model may be overwritten; a mistyped path must not cost the user any other file."""
    if path.exists():
        if path.is_file() and h5py.is_hdf5(path):
            with h5py.File(path, "r", locking=False) as file:
                if "members" in file and "format_version" in file.attrs:
                    return
        raise MenndlError(f"{path} exists, and is not a model. Give another file for --out.")


def write_model(path: Path, networks: Sequence[Path], mixture: Mixture) -> None:
    with writing_hdf5(path) as model:
        model.attrs.update(weights=mixture.weights, combine=mixture.combine, temperature=mixture.temperature)
        for position, source in enumerate(networks):
            member = model.create_group(f"members/{position}")
            with reading_hdf5(source, "network file") as network:
                attributes = {name: network.attrs[name] for name in ("id", "graph", "description")}
                preprocessing, weights = network.attrs["preprocessing"], read_arrays(network["weights"])
            model.attrs["preprocessing"] = preprocessing
            member.attrs.update(attributes)
            write_arrays(member, "weights", weights)


def read_model(path: Path) -> StoredModel:
    with reading_hdf5(path, "model file") as file:
        groups, mixture = [file], Mixture()
        if "members" in file:
            weights = tuple(file.attrs["weights"].tolist())
            groups = [file[f"members/{position}"] for position in range(len(weights))]
            mixture = Mixture(weights, file.attrs["combine"], float(file.attrs["temperature"]))
        members = tuple(
            Member(group.attrs["id"], from_json(Graph, group.attrs["graph"]), read_arrays(group["weights"]))
            for group in groups
        )
        return StoredModel(from_json(Preprocessing, file.attrs["preprocessing"]), members, mixture)
