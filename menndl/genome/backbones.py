"""The pretrained networks that load by name, and the graph of a trunk that is cut from one."""

import math
from dataclasses import dataclass, replace
from itertools import islice

from menndl.genome.architectures import ARCHITECTURES, STAGES
from menndl.genome.genes import SIMPLE, Trunk
from menndl.genome.layers import GraphBuilder
from menndl.genome.random_filters import GRIDS, has_random_filters, random_filter_builder
from menndl.genome.simple import values_builder
from menndl.graph.graph import Graph
from menndl.graph.operations import Shape

INPUT_NODE, READOUT_NODE = "backbone_input", "readout"
PUBLISHED_SIDE = 224
_SLICES_ALONG_AN_AXIS = 5
# Each is a cut and a grid. Middle stages suit images unlike photographs, and a grid keeps where things are.
_READOUTS = ((3, 3), (4, 1), (3, 1), (4, 3), (2, 1))
# A head is fitted on all images' features at once, so more images get a coarser grid.
_MOST_GRID_VALUES, _MOST_FILTER_VALUES = 2**23, 2**27


@dataclass(frozen=True)
class Backbone:
    """Pretrained weights. They expect red, green and blue from 0 to 1, less `mean` and divided by `std`.

    `source` is a repository of the Hugging Face hub, or the name of a user's folder. `revision` is the commit to
    download, and `sha256` the checksum of its weights. Only those in `BACKBONES` are sure to have both.
    """

    source: str
    architecture: str
    licence: str = "Apache-2.0"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    revision: str = ""
    sha256: str = ""

    def whole(self, side: int = PUBLISHED_SIDE) -> Trunk:
        return Trunk(self.source, self.architecture, side, STAGES, STAGES)


BACKBONES = {
    each.source: each
    for each in (
        Backbone(
            "facebook/dinov2-small",
            "dinov2_small",
            revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
            sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ),
        Backbone(
            "facebook/dinov2-base",
            "dinov2_base",
            revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
            sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        ),
        Backbone(
            "facebook/dinov2-large",
            "dinov2_large",
            revision="47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
            sha256="399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23",
        ),
        Backbone(
            "timm/resnet18.a1_in1k",
            "resnet18",
            revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
            sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
        Backbone(
            "timm/resnet50.a1_in1k",
            "resnet50",
            revision="767268603ca0cb0bfe326fa87277f19c419566ef",
            sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        ),
        Backbone(
            "timm/mobilenetv3_large_100.ra_in1k",
            "mobilenetv3_large_100",
            revision="96f46a1c52932f27492dff66c72378eb99b443a7",
            sha256="f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        ),
        Backbone(
            "timm/efficientnet_b0.ra_in1k",
            "efficientnet_b0",
            revision="1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
            sha256="d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
        ),
        Backbone(
            "timm/convnext_atto.d2_in1k",
            "convnext_atto",
            revision="435c0a8d02d5b872e90c8cde36887465982cb399",
            sha256="0f70bc49f1896c8c15af857d2d1d418abfaf097a62b4e29a35e6e65b752f5953",
        ),
        Backbone(
            "timm/convnext_tiny.fb_in22k",
            "convnext_tiny",
            revision="342f2588bb2ea79d793d0712c9be16ec6ae0149a",
            sha256="2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
        ),
    )
}


def is_transformer(trunk: Trunk) -> bool:
    return ARCHITECTURES[trunk.architecture].has_tokens


def input_size(trunk: Trunk, image_shape: Shape) -> tuple[int, int]:
    """Give the height and width that have about the image's shape, and the area of a square of the trunk's side."""
    step = ARCHITECTURES[trunk.architecture].step
    stretch = math.sqrt(image_shape[1] / image_shape[2]) if len(image_shape) == 3 else 1
    height, width = (step * max(1, round(side / step)) for side in (trunk.side * stretch, trunk.side / stretch))
    return height, width


def _stages(trunk: Trunk, image_shape: Shape, count: int) -> tuple[GraphBuilder, list[str]]:
    """Build this many stages, and name the last node of each."""
    builder = GraphBuilder(image_shape, "zeros", 0.0)
    builder.add_spectrogram()
    if len(image_shape) == 4:
        builder.add("slices", "volume_slices", side=min(trunk.side, max(image_shape[1:])), count=_SLICES_ALONG_AN_AXIS)
    builder.add(INPUT_NODE, "backbone_input", size=input_size(trunk, image_shape))
    return builder, [builder.last for _ in islice(ARCHITECTURES[trunk.architecture].stages(builder), count)]


def trunk_builder(trunk: Trunk, image_shape: Shape) -> GraphBuilder:
    """Begin a graph with the trunk, up to the vector of features that a head takes."""
    if has_random_filters(trunk):
        return random_filter_builder(trunk, image_shape)
    if trunk.architecture == SIMPLE:
        return values_builder(trunk, image_shape)
    builder, ends = _stages(trunk, image_shape, trunk.cut)
    architecture, widths = ARCHITECTURES[trunk.architecture], {}
    if architecture.has_tokens:
        builder.add("layernorm", "channel_norm")
    for source in (*ends[:-1] * trunk.every_stage, builder.last):
        name = f"mean_of_{source}" if trunk.every_stage else READOUT_NODE
        pooled = f"{name}_of_a_slice" if len(image_shape) == 4 else name
        if architecture.has_tokens:
            rows = input_size(trunk, image_shape)[0] // architecture.step
            builder.add(pooled, "token_grid_mean", (source,), grid=trunk.grid, rows=rows)
        else:
            builder.add(pooled, "grid_mean", (source,), grid=trunk.grid)
        if pooled != name:
            builder.add(name, "mean_of_views", count=3 * _SLICES_ALONG_AN_AXIS)
        widths[name] = builder.shape[0]
    if trunk.every_stage:
        builder.add(READOUT_NODE, "side_by_side", tuple(widths), width=sum(widths.values()))
    return builder


def feature_blocks(trunk: Trunk, image_shape: Shape) -> list[int]:
    """Give the widths of the parts of a trunk's features, each of which has a scale of its own."""
    graph = trunk_graph(trunk, image_shape)
    footprints, last = graph.footprints(), graph.nodes[-1]
    return [footprints[name].shape[0] for name in (last.inputs if trunk.every_stage else [last.name])]


def trunk_graph(trunk: Trunk, image_shape: Shape) -> Graph:
    return trunk_builder(trunk, image_shape).finish()


def shared_readouts(trunk: Trunk, image_shape: Shape, images: int) -> list[Trunk]:
    """List the frozen trunks whose features one pass of this backbone, at this size, gives."""
    if has_random_filters(trunk):
        first, second = (
            Trunk(trunk.source, trunk.architecture, trunk.side, STAGES, STAGES, grid)
            for grid in GRIDS[len(image_shape) - 1]
        )
        fits = images * trunk_builder(second, image_shape).shape[0] <= _MOST_FILTER_VALUES
        return [first, second] if fits or trunk.grid == second.grid else [first]

    def fitting(cut: int, finest: int) -> Trunk:
        grids = [Trunk(trunk.source, trunk.architecture, trunk.side, cut, cut, grid) for grid in range(finest, 0, -1)]
        small = (each for each in grids if images * trunk_builder(each, image_shape).shape[0] <= _MOST_GRID_VALUES)
        return next(small, grids[-1])

    every_stage = replace(fitting(STAGES, 1), every_stage=True)
    return [every_stage, *dict.fromkeys(fitting(*readout) for readout in _READOUTS)]


def frozen_nodes(trunk: Trunk, image_shape: Shape) -> list[str]:
    """Name the nodes that keep their pretrained weights."""
    early, every = (_stages(trunk, image_shape, count)[0].finish().nodes for count in (trunk.frozen, trunk.cut))
    after_input = every[1 + [each.name for each in every].index(INPUT_NODE) :]
    return [
        each.name
        for each in after_input
        if each in early or (trunk.fixed_depthwise and each.operation == "depthwise_conv")
    ]
