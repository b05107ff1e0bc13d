"""An entry of the table: what one recipe, at one length, predicted on one data set, and what that cost."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote_plus

import numpy as np

from benchmarks.suite.datasets import Dataset

START_UP_FILE, TARGETS_FILE = "start-up.json", "labelled-targets.npy"


@dataclass(frozen=True)
class Cost:
    """The seconds to learn and to score the validation set, and those to score the test set."""

    training: float = 0.0
    testing: float = 0.0


@dataclass(frozen=True)
class Entry:
    """One training of the table.

    Attributes:
        recipe: The recipe's name, which starts with its family.
        length: The seconds that it was allowed, or 0 for a fit in closed form.
        own: What it cost by itself.
        shared: The costs of the steps that other entries need too, such as a frozen pass, by name.
        rows: The positions of its validation examples among all the labelled ones.
        validation: Its calibrated probabilities, with the classes last, or its numbers in the targets' units.
        test: Likewise, for the test examples.
    """

    recipe: str
    length: int
    own: Cost
    shared: dict[str, Cost]
    rows: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @property
    def name(self) -> str:
        return f"{self.recipe} for {self.length} s" if self.length else self.recipe

    @property
    def family(self) -> str:
        return family_of(self.recipe)


def family_of(recipe: str) -> str:
    """Give a recipe's family, which is the first word of its name."""
    return recipe.split()[0]


def table_folder(dataset: Dataset, machine: str, work: Path) -> Path:
    """Give the folder of a data set's entries. Costs hold for one machine only."""
    return work / "table" / quote_plus(machine) / dataset.name


def entry_file(folder: Path, recipe: str, length: int) -> Path:
    return folder / f"{quote_plus(recipe)}-{length}.npz"


def write_entry(folder: Path, entry: Entry) -> None:
    """Store an entry, whole or not at all."""
    facts = {"recipe": entry.recipe, "length": entry.length, "own": asdict(entry.own)}
    facts["shared"] = {name: asdict(cost) for name, cost in entry.shared.items()}
    unfinished = folder / "unfinished"
    with unfinished.open("wb") as file:
        np.savez(file, facts=json.dumps(facts), rows=entry.rows, validation=entry.validation, test=entry.test)
    unfinished.replace(entry_file(folder, entry.recipe, entry.length))


def read_entries(folder: Path) -> list[Entry]:
    entries = []
    for file in sorted(folder.glob("*.npz")):
        with np.load(file) as arrays:
            facts = json.loads(arrays["facts"].item())
            shared = {name: Cost(**cost) for name, cost in facts["shared"].items()}
            own = Cost(**facts["own"])
            predictions = arrays["rows"], arrays["validation"], arrays["test"]
            entries.append(Entry(facts["recipe"], facts["length"], own, shared, *predictions))
    return entries
