"""Samples of a model's inputs, which are read one at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, overload

import numpy as np

from npuseal import files
from npuseal.data.arrays import parse_npy, parse_npz
from npuseal.errors import InputError
from npuseal.graph.model import Array, Arrays, OpenShape, Shape
from npuseal.schema import sha256

LABELS = "labels"
NOT_CODES = "The model takes floats. Scale and normalise these integers as it expects, and save the result."


class Input(NamedTuple):
    """What a sample must hold for one input. Floats may stand for its codes."""

    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Samples(Sequence[Arrays]):
    """Each sample has an array for each input.

    Attributes:
        names: What messages call each.
        read: From a sample's index to its arrays.
        labels: Each one's class, if they have any.

    """

    names: Sequence[str]
    read: Callable[[int], Arrays]
    labels: Array | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.read, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Arrays: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> "Arrays | Self":
        return self.at(range(len(self))[index]) if isinstance(index, slice) else self.read(range(len(self))[index])

    def at(self, indexes: Sequence[int]) -> Self:
        labels = None if self.labels is None else self.labels[list(indexes)]
        return replace(
            self, names=[self.names[i] for i in indexes], read=lambda i: self.read(indexes[i]), labels=labels
        )

    def spread(self, most: int) -> Self:
        """At most so many, from all over."""
        return self[:: -(-len(self) // most)]

    def map(self, change: Callable[[Arrays], Arrays]) -> Self:
        return replace(self, read=lambda index: change(self.read(index)))


class ArrayFile:
    """A .npz file with an array for each input, and perhaps labels; or one array of any name, for a single input."""

    def __init__(self, path: Path) -> None:
        content, self.source = files.read(path), str(path)
        self.sha256 = sha256(content)
        is_npy = content.startswith(b"\x93NUMPY")
        self.arrays = {"": parse_npy(content, self.source)} if is_npy else parse_npz(content, self.source)

    def shapes(self, declared: Mapping[str, OpenShape]) -> dict[str, Shape]:
        """For each input that has an open size beyond its batch, the shape of a sample of it."""
        shapes = {}
        for name, array in self._by_input(declared).items():
            if None in (declared.get(name, ())[1:] or declared.get(name, ())):
                shapes[name] = (1, *array.shape[1:]) if array.ndim == len(declared[name]) else array.shape[1:]
        return shapes

    def samples(self, inputs: Mapping[str, Input], optional: Collection[str] = (), _classes: int = 0) -> Samples:
        needed = [name for name in inputs if name not in optional]
        if not set(needed) <= set(arrays := self._by_input(needed, inputs)) <= set(inputs):
            hint = f"Save one array for each input, and any {LABELS}: numpy.savez(FILE, **{{NAME: samples}})."
            raise InputError(f"{self.source}: expected the arrays {needed}, found {list(self.arrays)}", hint)
        columns = {name: _column(inputs[name], array, f"{self.source}: {name!r}") for name, array in arrays.items()}
        count, *others = sorted({len(each) for each in columns.values()})
        if others:
            raise InputError(f"{self.source}: expected equally many samples of each input, found {[count, *others]}")
        labels = None if LABELS in inputs else self.arrays.get(LABELS)
        if labels is not None and (labels.dtype.kind == "f" or labels.shape not in {(count,), (count, 1)}):
            found = f"expected {count:,} integers, found {labels.dtype}{list(labels.shape)}"
            raise InputError(
                f"{self.source}: {LABELS!r}: {found}", "Give each sample's class as a number, counted from 0."
            )
        names = [f"sample {index}" for index in range(count)]
        return Samples(
            names,
            lambda index: {x: each[index] for x, each in columns.items()},
            None if labels is None else labels.ravel(),
        )

    def _by_input(self, needed: Collection[str], known: Collection[str] = ()) -> dict[str, Array]:
        arrays = {name: each for name, each in self.arrays.items() if name != LABELS or name in {*needed, *known}}
        if len(arrays) == len(needed) == 1 and set(arrays) <= {"", "arr_0"}:
            return dict(zip(needed, arrays.values(), strict=True))
        return arrays


def _column(wanted: Input, array: Array, source: str) -> Array:
    sample = wanted.shape[1:] if wanted.shape[0] == 1 else wanted.shape
    if (array.dtype.kind != "f" and array.dtype.name != wanted.dtype) or array.shape[1:] not in {wanted.shape, sample}:
        kinds = "floats" if wanted.dtype.startswith("float") else f"floats or {wanted.dtype} codes"
        expected = f"[{', '.join(map(str, ('samples', *sample)))}] of {kinds}"
        hint = NOT_CODES * (array.dtype.kind != "f" and wanted.dtype.startswith("float"))
        raise InputError(f"{source}: expected {expected}, found {array.dtype}{list(array.shape)}", hint)
    if not np.abs(np.array([array.min(), array.max()], np.float64)).max() <= np.finfo(np.float32).max:
        raise InputError(f"{source}: expected finite numbers that float32 can hold, found NaN or infinity")
    return array.reshape(-1, *wanted.shape)
