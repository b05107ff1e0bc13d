"""The shape and scale of what a network takes in."""

from dataclasses import dataclass

from menndl.graph.operations import Shape


@dataclass(frozen=True)
class Preprocessing:
    """How images are prepared for a network. `image_shape` is (channels, height, width).

    `pixel_type` is what the images were stored as, and `white` its value for full brightness, where that is known.
    """

    image_shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixel_type: str | None = None
    white: float | None = None
    resized: bool = False
