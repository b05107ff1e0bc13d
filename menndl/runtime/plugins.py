"""Layers and fitness metrics from outside the package. Workers import the modules that registered them."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Container
from typing import TYPE_CHECKING

import numpy as np

from menndl.errors import MenndlError
from menndl.genome.layers import CUSTOM_LAYERS, LAYER_TYPES, LayerType
from menndl.graph.operations import OPERATIONS, Footprint, Shape
from menndl.task import TASKS
from menndl.task.scoring import CUSTOM_METRICS

if TYPE_CHECKING:
    from torch import nn

VARIABLE = "MENNDL_PLUGINS"
_BUILT_IN_METRICS = {name for task in TASKS.values() for name in task.fitness_metrics}
_BUILT_IN = {*_BUILT_IN_METRICS, *LAYER_TYPES, *OPERATIONS, "classifier", "readout", "logits", "input"}
_modules: dict[str, None] = {}


def register_metric(name: str, score: Callable[[np.ndarray, np.ndarray], float]) -> None:
    """Allow `metric = name`. `score` takes validation logits and stored targets, and more is better."""
    _admit(name, r"[a-z][a-z0-9_]*", _BUILT_IN_METRICS)

    def checked(logits: np.ndarray, labels: np.ndarray) -> float:
        if not np.isfinite(value := float(score(logits, labels))):
            raise ValueError(f"the metric {name} gave {value}")
        return value

    CUSTOM_METRICS[name] = checked


def register_layer(name: str, make: Callable[[int], "nn.Module"]) -> None:
    """Allow `name` in `space.layers`. `make` takes a channel count, and its module keeps its images' shape."""
    # Names with an underscore are kept for built-in layers.
    _admit(name, r"[a-z][a-z0-9]*", _BUILT_IN)
    import torch

    from menndl.nn.modules import MODULES

    def footprint(shape: Shape) -> Footprint:
        with torch.device("meta"):
            return Footprint(shape, sum(each.numel() for each in make(shape[0]).parameters()))

    OPERATIONS[name], MODULES[name] = footprint, lambda shape: make(shape[0])
    LAYER_TYPES[name] = LayerType((), name, lambda graph, node: graph.add(node, name), in_head=False)
    CUSTOM_LAYERS.add(name)


def _admit(name: str, pattern: str, taken: Container[str]) -> None:
    if not re.fullmatch(pattern, name) or name in taken:
        raise MenndlError(f"Cannot register {name!r}. Choose a name that matches {pattern} and is not built in.")
    module = sys._getframe(2).f_globals["__name__"]
    if module == "__main__":
        raise MenndlError(f"Register {name!r} in a module of its own, and import that: the workers must import it too.")
    _modules[module] = None


def for_workers() -> dict[str, str]:
    return {VARIABLE: ",".join(_modules)}


def import_named() -> None:
    """Import the plugins that the environment names. A run or a model never names code."""
    for module in filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(","))):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise MenndlError(
                f"Cannot import {module}, which {VARIABLE} names: {error}. Put it on PYTHONPATH."
            ) from None
