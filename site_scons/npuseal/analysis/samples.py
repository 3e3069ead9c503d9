"""The user's data for an evaluation: an array for each input, and perhaps labels."""

from dataclasses import dataclass

import numpy as np

from npuseal.errors import InputError
from npuseal.graph.model import Array, Arrays, Graph, Tensor

LABELS = "labels"
FLOATS = ("float32", "float64")


@dataclass(frozen=True)
class Samples:
    count: int
    inputs: Arrays  # codes or floats, with a leading axis of samples before the input's own shape
    labels: Array | None
    labelled: str  # the output whose classes they are


def classes(tensor: Tensor) -> int:
    """The length of its last axis that is longer than 1."""
    return next((size for size in reversed(tensor.shape) if size > 1), 1)


def samples_of(graph: Graph, arrays: Arrays, source: str) -> Samples:
    """Raises InputError, which calls the file `source`, unless the arrays fit the graph."""
    if set(arrays) - {LABELS} != set(graph.inputs) - {LABELS} or not set(arrays) >= set(graph.inputs):
        hint = f"Save one array for each input, and any {LABELS}: numpy.savez(FILE, **{{NAME: samples}})."
        raise InputError(f"{source}: expected the arrays {list(graph.inputs)}, found {list(arrays)}", hint)
    inputs = {x.name: _frames(x, arrays[x.name], f"{source}: {x.name!r}") for x in graph.select(graph.inputs)}
    count, *others = sorted({len(each) for each in inputs.values()})
    if others:
        raise InputError(f"{source}: expected equally many samples of each input, found {[count, *others]}")
    if LABELS in inputs or LABELS not in arrays:
        return Samples(count, inputs, None, "")
    labels, source = arrays[LABELS], f"{source}: {LABELS!r}"
    if labels.dtype.kind == "f" or labels.shape not in {(count,), (count, 1)}:
        found = f"expected {count:,} integers, found {labels.dtype}{list(labels.shape)}"
        raise InputError(f"{source}: {found}", "Give each sample's class as a number, counted from 0.")
    scores = next((y for y in graph.select(graph.outputs) if y.size == classes(y) > 1), None)
    if scores is None:
        raise InputError(f"{source}: no output of {graph.name} is one list of class scores", "Leave the labels out.")
    if labels.min() < 0 or labels.max() >= scores.size:
        found = f"found {labels.min()} to {labels.max()}"
        raise InputError(f"{source}: expected classes of {scores.name!r}, from 0 to {scores.size - 1}, {found}")
    return Samples(count, inputs, labels.ravel(), scores.name)


def _frames(x: Tensor, array: Array, source: str) -> Array:
    sample = x.shape[1:] if x.shape[0] == 1 else x.shape
    if array.dtype.name not in {x.dtype, *FLOATS} or array.shape[1:] not in {x.shape, sample}:
        expected = f"[{', '.join(map(str, ('samples', *sample)))}] of float32, float64 or {x.dtype} codes"
        hint = f"The input is {x.describe()}. Floats are the real values that its codes stand for."
        raise InputError(f"{source}: expected {expected}, found {array.dtype}{list(array.shape)}", hint)
    if not np.abs(np.array([array.min(), array.max()], np.float64)).max() <= np.finfo(np.float32).max:
        raise InputError(f"{source}: expected finite numbers that float32 can hold, found NaN or infinity")
    return array.reshape(-1, *x.shape)
