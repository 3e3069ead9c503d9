"""What a float graph does on samples. Only sums are kept, so memory does not grow with the samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npuseal.graph.model import Array, Arrays, Graph, Node, Range
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.windows import Conv
from npuseal.graph.oracle import Oracle
from npuseal.progress import counted
from npuseal.quantise.ranges import extremes, hull

MAX_BLOCK = 1152  # a filter's values are rounded in blocks of at most so many
WINDOWS = 1024  # that are taken of each sample, for a convolution


@dataclass
class Spread:
    """Of a tensor's values."""

    range: Range = (math.inf, -math.inf)
    count: int = 0
    total: float = 0
    squares: float = 0

    @property
    def variance(self) -> float:
        """A value that never varies is measured by its size."""
        mean, energy = self.total / self.count, self.squares / self.count
        return variance if (variance := energy - mean**2) > 1e-9 * energy else energy or 1


class Moments:
    """Of the values that a layer's filters meet: for each block, their sum and the sums of their products."""

    def __init__(self) -> None:
        self.count, self.sums, self.products = 0, np.zeros(()), np.zeros(())

    def add(self, patches: Array) -> None:
        self.count += patches.shape[-1]
        self.sums = self.sums + patches.sum(-1)
        self.products = self.products + patches @ patches.swapaxes(1, 2)


def observe(graph: Graph, samples: Sequence[Arrays]) -> tuple[dict[str, Spread], dict[str, Moments]]:
    """By tensor, and by the name of each layer that has float weights of its own."""
    spreads = {each.name: Spread() for each in graph.tensors if not each.is_constant}
    oracle, moments = Oracle(graph), {node.name: Moments() for node in float_layers(graph)}
    for index, sample in enumerate(counted(samples, "finding ranges")):
        for name, values in oracle.tensors(sample):
            spread = spreads[name]
            spread.range = hull(spread.range, extremes(graph, name, values))
            spread.count += values.size
            spread.total += float(values.sum())
            spread.squares += float(np.vdot(values, values))
            for node in (each for each in graph.consumers[name] if each.name in moments):
                moments[node.name].add(_patches(graph, node, values, index))
    return spreads, moments


def float_layers(graph: Graph) -> Iterator[Node]:
    """The products whose float weights and bias no other node reads."""
    for node in graph.nodes:
        constants = graph.select(node.inputs[1:])
        are_own = all(
            each.is_constant and each.dtype == "float32" and graph.sole_consumer(each.name) for each in constants
        )
        if are_own and (node.op in {"Conv", "Gemm"} or (node.op == "MatMul" and len(constants[0].shape) == 2)):
            yield node


def _patches(graph: Graph, node: Node, x: Array, index: int) -> Array:
    """[blocks, values, windows]. Of a large picture, each sample gives another few."""
    if isinstance(conv := operation_of(node), Conv):
        kernel = graph.by_name[node.inputs[1]].shape[2:]
        windows, rank = conv.windows(x, kernel, conv.dilations), len(kernel)
        step = math.ceil((math.prod(windows.shape[2 : x.ndim]) / WINDOWS) ** (1 / rank))
        starts = np.unravel_index(index % step**rank, (step,) * rank)
        windows = windows[
            :, :, *(slice(at % size, None, step) for at, size in zip(starts, windows.shape[2:], strict=False))
        ]
        rows = np.moveaxis(windows, (1, *range(-rank, 0)), range(rank + 1)).reshape(
            conv.group, -1, windows[:, 0].size // math.prod(kernel)
        )
    else:
        rows = x.reshape(1, -1, x.shape[-1]).swapaxes(1, 2)
    size = max(each for each in range(1, MAX_BLOCK + 1) if rows.shape[1] % each == 0)
    return rows.reshape(-1, size, rows.shape[2])
