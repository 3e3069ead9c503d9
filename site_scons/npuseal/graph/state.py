"""Carry a graph's state from frame to frame. native/src/state.cc does the same on the device.

A *whole* frame holds every input or output, as the NBG takes and gives them. A stream's frame leaves the state out.
"""

from collections.abc import Callable

import numpy as np

from npuseal.graph.model import Array, Arrays, Graph
from npuseal.schema import Bytes

WholeFrame = Callable[[Arrays], Arrays]


def stream_view(graph: Graph) -> Graph:
    """The graph as a stream's user sees it. It serves to pack and compare frames, and not to compute them."""
    paired = {name for pair in graph.state for name in pair}
    inputs, outputs = (tuple(name for name in names if name not in paired) for names in (graph.inputs, graph.outputs))
    return graph.replace(inputs=inputs, outputs=outputs, state=())


class State:
    """What one stream remembers. It starts as real zero."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.view = graph, stream_view(graph)
        self.reset()

    def reset(self) -> None:
        inputs = self.graph.select([x for x, _ in self.graph.state])
        self._codes = {x.name: np.full(x.shape, x.zero_point, x.dtype) for x in inputs}

    def step(self, compute: WholeFrame, inputs: Arrays) -> dict[str, Array]:
        """One frame of the stream, which may bring its own state. If `compute` raises, the state stays as it was."""
        outputs = compute({**self._codes, **inputs})
        self._codes = {x: outputs[y].copy() for x, y in self.graph.state}
        return {name: outputs[name] for name in self.view.outputs}

    def stream(self, compute: WholeFrame, packed_inputs: Bytes) -> bytes:
        """Many frames in order, packed as `bin/run stream` takes and gives them."""
        frames = self.view.unpack(self.view.inputs, packed_inputs)
        results = (self.step(compute, dict(zip(frames, x, strict=True))) for x in zip(*frames.values(), strict=True))
        return b"".join(codes.tobytes() for result in results for codes in result.values())
