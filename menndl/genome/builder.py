"""Append operations to a graph, keeping track of the open residual link."""

from dataclasses import dataclass

from menndl.graph.graph import INPUT, Argument, Graph, Node
from menndl.graph.operations import Shape


@dataclass
class _Link:
    name: str
    source: str
    convolutions_left: int
    stride: int = 1


class GraphBuilder:
    def __init__(self, input_shape: Shape) -> None:
        self._nodes: list[Node] = []
        self._shapes = {INPUT: input_shape}
        self._last = INPUT
        self._link: _Link | None = None

    @property
    def shape(self) -> Shape:
        return self._shapes[self._last]

    def add(self, name: str, operation: str, inputs: tuple[str, ...] = (), **arguments: Argument) -> None:
        node = Node(name, operation, inputs or (self._last,), arguments)
        self._nodes.append(node)
        self._shapes[name] = node.footprint(self._shapes[node.inputs[0]]).shape
        self._last = name

    def open_link(self, name: str, span: int) -> None:
        self.close_link()
        self._link = _Link(name, self._last, span)

    def advance_link(self, convolutions: int, stride: int) -> None:
        """Call before a convolution or pooling: a link that has covered its span ends there."""
        if self._link and self._link.convolutions_left == 0:
            self.close_link()
        if self._link:
            self._link.convolutions_left -= convolutions
            self._link.stride *= stride

    def close_link(self) -> None:
        link, self._link = self._link, None
        if link is None:
            return
        branch, shortcut, channels = self._last, link.source, self.shape[0]
        if self._shapes[shortcut] != self.shape:
            shortcut = f"{link.name}_projection"
            self.add(shortcut, "conv", (link.source,), channels=channels, kernel=1, stride=link.stride, bias=False)
        self.add(link.name, "add", (branch, shortcut))

    def finish(self) -> Graph:
        return Graph(self._shapes[INPUT], tuple(self._nodes))
