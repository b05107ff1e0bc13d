"""A model as one graph from raw pixels to probabilities, in formats that run without this package."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ensemble.combination import VOTE_TIE_BREAK
from menndl.errors import MenndlError, look_up, warn
from menndl.nn.network import sharing_trunks
from menndl.store.files import replacing
from menndl.store.model_file import StoredModel

# Keeps the logarithm of a probability that has underflowed finite.
_TINIEST = 1e-37


def _log_mean_softmax(logits: Tensor, weights: Tensor) -> Tensor:
    # In logarithms: a high temperature would magnify float32's rounding of tiny probabilities.
    return torch.logsumexp(logits.log_softmax(-1) + weights.log(), dim=0)


def _log_vote(logits: Tensor, weights: Tensor) -> Tensor:
    ballots = (logits.argmax(-1, keepdim=True) == torch.arange(logits.shape[-1])).float()
    shares = (1 - VOTE_TIE_BREAK) * ballots + VOTE_TIE_BREAK * logits.softmax(-1)
    return (weights * shares).sum(0).clamp(min=_TINIEST).log()


# Those of `ensemble.combination`, as logarithms of probabilities up to a constant.
_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "softmax": _log_mean_softmax,
    "logits": lambda logits, weights: (weights * logits).sum(0),
    "vote": _log_vote,
}


class _PixelsToProbabilities(nn.Module):
    mean: Tensor
    std: Tensor
    weights: Tensor

    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        networks, self._places = sharing_trunks(stored)
        self.members = nn.ModuleList(networks)
        self._combine = look_up(_COMBINERS, stored.mixture.combine, "way to combine")
        self._temperature, shares = stored.mixture.temperature, torch.tensor(stored.mixture.weights)
        self._clip, dtype = stored.preprocessing.clip, torch.float64 if stored.preprocessing.has_large_offset else None
        self.register_buffer("mean", torch.tensor(stored.preprocessing.mean, dtype=dtype).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(stored.preprocessing.std).view(-1, 1, 1))
        self.register_buffer("weights", (shares / shares.sum()).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        normalised = ((images.clamp(*self._clip) if self._clip else images) - self.mean).float() / self.std
        outputs = torch.cat([member(normalised) for member in self.members], 1).chunk(len(self._places), 1)
        logits = torch.stack([outputs[place] for place in self._places])
        return (self._combine(logits, self.weights) / self._temperature).softmax(-1)


def _write_pt2(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    # They would be stored as a pickle.
    program.example_inputs = None
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=metadata)


def _write_onnx(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted = torch.onnx.export(
        program,
        (),
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert converted
    converted.model.metadata_props.update(metadata)
    # Stack traces of the export, with this machine's paths.
    for node in converted.model.graph:
        node.metadata_props.clear()
    path.write_bytes(converted.model_proto.SerializeToString())


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_pt2}


def export_model(stored: StoredModel, out: Path) -> None:
    write = look_up(_WRITERS, out.suffix.lower(), "ending for --out")
    if stored.selection:
        raise MenndlError(
            "Skill selection changes the weights for each image, which a fixed graph cannot do. "
            "Build the Supermodel with --selection none."
        )
    preprocessing = stored.preprocessing
    facts = {name: getattr(preprocessing, name) for name in ("image_shape", "pixel_type", "white")}
    facts["class_names"] = stored.task.class_names
    if stored.pretrained:
        facts["pretrained"] = [vars(origin) for origin in stored.pretrained]
    module = _PixelsToProbabilities(stored).eval()
    example = torch.zeros(2, *preprocessing.image_shape, dtype=module.mean.dtype)
    if preprocessing.has_large_offset:
        warn("The exported model takes float64, because float32 cannot hold this data's variation beside its mean.")
    with warnings.catch_warnings(action="ignore"), replacing(out, sweep=True) as path:
        program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        write(program, {name: json.dumps(value) for name, value in facts.items()}, path)
