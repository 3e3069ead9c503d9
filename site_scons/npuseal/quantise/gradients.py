"""How much a graph's outputs change with each of its tensors, by one pass backwards.

An operation's traits give most gradients. They only weigh errors, so that of a mean over a window may be rough.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from npuseal.graph.model import Array, Arrays, Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.activations import Softmax
from npuseal.graph.ops.base import Operation
from npuseal.graph.ops.matrices import Gemm, MatMul
from npuseal.graph.ops.reductions import LayerNormalization, ReduceMax, ReduceMean, ReduceMin, ReduceSum
from npuseal.graph.ops.windows import Conv, MaxPool

STEP = 1e-4  # of an operand's largest value, for a difference quotient


def backwards(graph: Graph, values: Arrays, seeds: Arrays) -> Iterator[tuple[Node | None, dict[str, Array]]]:
    """Yield each node, last first, with the gradients of its results; and then None, with those of the inputs.

    `values` has every tensor of one frame, constants too, and `seeds` the gradients that some have to begin with.
    """
    gradients = dict(seeds)

    def taken(names: Sequence[str]) -> dict[str, Array]:
        return {name: gradients.pop(name) if name in gradients else np.zeros(values[name].shape) for name in names}

    for node in reversed(graph.nodes):
        yield node, (results := taken(node.outputs))
        inputs = graph.select(node.inputs)
        for index, x in enumerate(inputs):
            if not x.is_constant and not graph.by_name[node.outputs[0]].is_index:
                own = gradient(operation_of(node), [*results.values()], index, [values[each.name] for each in inputs])
                gradients[x.name] = gradients[x.name] + own if x.name in gradients else own
    yield None, taken(graph.inputs)


@functools.singledispatch
def gradient(operation: Operation, results: list[Array], index: int, inputs: list[Array]) -> Array:
    """Of the input `index`, from those of the `results`."""
    x = inputs[index]

    def given(changed: Array) -> list[Array]:
        return operation.results([*inputs[:index], changed, *inputs[index + 1 :]])

    if operation.is_elementwise:
        step = STEP * (np.abs(x).max() or 1)
        return _summed_to(results[0] * (given(x + step)[0] - given(x - step)[0]) / (2 * step), x.shape)
    if operation.is_data_movement:  # each result takes its gradient back to where it came from
        numbers, total = np.arange(float(x.size)).reshape(x.shape), np.zeros(x.size)
        for each, moved, shifted in zip(results, given(numbers), given(numbers + 1), strict=True):
            is_own = moved != shifted
            total += np.bincount(moved[is_own].astype(np.intp), each[is_own], x.size)
        return total.reshape(x.shape)
    # A mean or an interpolation: each value takes a share of the nearest result's.
    nearest = np.ix_(*(np.arange(size) * new // size for size, new in zip(x.shape, results[0].shape, strict=True)))
    return np.asarray(results[0][nearest] * (results[0].size / x.size))


@gradient.register
def _chosen(operation: MaxPool | ReduceMax | ReduceMin, results: list[Array], _: int, inputs: list[Array]) -> Array:
    order = np.argsort(inputs[0].astype(np.float32), axis=None, kind="stable")
    ranks = np.empty(order.size)
    ranks[order] = np.arange(order.size)
    chosen = order[operation.results([ranks.reshape(inputs[0].shape)])[0].astype(np.intp)]
    return np.bincount(chosen.ravel(), results[0].ravel(), order.size).reshape(inputs[0].shape)


@gradient.register
def _sum(operation: ReduceMean | ReduceSum, results: list[Array], _: int, inputs: list[Array]) -> Array:
    x, share = inputs[0], results[0].size / inputs[0].size if isinstance(operation, ReduceMean) else 1
    kept = [1 if axis in operation.reduced(x.shape) else size for axis, size in enumerate(x.shape)]
    return np.broadcast_to(results[0].reshape(kept) * share, x.shape)


@gradient.register
def _convolution(operation: Conv, results: list[Array], _: int, inputs: list[Array]) -> Array:
    (x, weights, *_bias), (result,), groups = inputs, results, operation.group
    kernel, ones, pads = weights.shape[2:], (1,) * (x.ndim - 2), operation.padding(x.ndim - 2)
    padded = np.pad(np.zeros(x.shape), [(0, 0), (0, 0), *pads])
    filters = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    rows = result.reshape(len(x), groups, filters.shape[2], -1)
    for tap in np.ndindex(*kernel):
        axes = zip(tap, result.shape[2:], operation.strides or ones, operation.dilations or ones, strict=True)
        met = (slice(at * d, at * d + (size - 1) * s + 1, s) for at, size, s, d in axes)
        spread = filters[..., *tap] * rows if filters.shape[2] == 1 else filters[..., *tap] @ rows
        padded[:, :, *met] += spread.reshape(len(x), -1, *result.shape[2:])
    return padded[:, :, *(slice(before, before + size) for (before, _), size in zip(pads, x.shape[2:], strict=True))]


@gradient.register
def _product(operation: Gemm | MatMul, results: list[Array], index: int, inputs: list[Array]) -> Array:
    a, b = inputs[0], inputs[1].T if isinstance(operation, Gemm) and operation.transB else inputs[1]
    if index:
        return _summed_to(a.swapaxes(-1, -2) @ results[0], b.shape)
    return np.asarray(results[0] @ b.swapaxes(-1, -2))


@gradient.register
def _softmax(operation: Softmax, results: list[Array], _: int, inputs: list[Array]) -> Array:
    y = operation.evaluate(inputs[0])
    return np.asarray(y * (results[0] - (results[0] * y).sum(operation.axis, keepdims=True)))


@gradient.register
def _normalisation(operation: LayerNormalization, results: list[Array], _: int, inputs: list[Array]) -> Array:
    x, scaled = inputs[0], results[0] * inputs[1]
    axes = tuple(range(operation.axis % x.ndim, x.ndim))
    deviation = np.sqrt(x.var(axes, keepdims=True) + operation.epsilon)
    normal = (x - x.mean(axes, keepdims=True)) / deviation
    centred = scaled - scaled.mean(axes, keepdims=True) - normal * (scaled * normal).mean(axes, keepdims=True)
    return np.asarray(centred / deviation)


def _summed_to(values: Array, shape: tuple[int, ...]) -> Array:
    """The reverse of broadcasting."""
    values = values.sum(tuple(range(values.ndim - len(shape))))
    return np.asarray(values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True))
