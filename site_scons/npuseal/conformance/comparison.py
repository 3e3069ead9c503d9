"""How far a device's answer is from the expected one."""

from typing import Literal

import numpy as np

from npuseal.graph.model import FAR, Array, Graph, Tensor
from npuseal.schema import Bytes, Model


class Difference(Model):
    frame: int
    output: str
    index: tuple[int, ...]
    expected: str
    found: str


class Comparison(Model):
    frames: int
    values: int
    unit: Literal["bytes", "values"]
    differing: int
    over_tolerance: int
    largest_error: int
    first: Difference | None  # the first that is over the tolerance

    @property
    def passed(self) -> bool:
        return self.frames > 0 and self.over_tolerance == 0

    def followed_by(self, later: "Comparison") -> "Comparison":
        """Of the frames of both."""
        sums = {
            key: getattr(self, key) + getattr(later, key) for key in ("frames", "values", "differing", "over_tolerance")
        }
        first = self.first or (
            later.first and later.first.model_copy(update={"frame": self.frames + later.first.frame})
        )
        return Comparison(
            **sums, unit=self.unit, largest_error=max(self.largest_error, later.largest_error), first=first
        )

    def describe(self) -> str:
        text = f"{self.differing:,} of {self.values:,} {self.unit} differ"
        if self.differing and self.largest_error < FAR:
            text += f", by at most {self.largest_error} code{'s' * (self.largest_error > 1)}"
        if first := self.first:
            text += f"; {self.over_tolerance:,} are over the tolerance, the first in frame {first.frame} at "
            text += f"{first.output}{list(first.index)}: expected {first.expected}, found {first.found}"
        return text


def errors_in_codes(tensor: Tensor, expected: Array, found: Array) -> Array:
    """Both have a leading axis of frames. Another class number is never near."""
    with np.errstate(invalid="ignore"):
        distance = np.abs(expected.astype(np.float64) - found)
    if tensor.is_float:
        distance = np.ceil([each / tensor.resolution(frame) for each, frame in zip(distance, expected, strict=True)])
    return np.asarray(np.minimum(np.nan_to_num(distance * (FAR if tensor.is_index else 1), nan=FAR), FAR), np.int64)


def compare(graph: Graph, expected: Bytes, found: Bytes) -> Comparison:
    """Both are whole output frames, equally many."""
    wanted, got = graph.unpack(graph.outputs, expected), graph.unpack(graph.outputs, found)
    errors = {name: errors_in_codes(graph.by_name[name], wanted[name], got[name]) for name in graph.outputs}
    firsts = []
    for name, error in errors.items():
        if (over := error > graph.tolerance).any():
            at = tuple(int(i) for i in np.unravel_index(over.argmax(), over.shape))
            values = {"expected": str(wanted[name][at]), "found": str(got[name][at])}
            firsts.append(Difference(frame=at[0], output=name, index=at[1:], **values))
    values_compared = sum(error.size for error in errors.values())
    return Comparison(
        frames=len(expected) // graph.frame_bytes(graph.outputs),
        values=values_compared,
        unit="bytes" if values_compared == len(expected) else "values",
        differing=sum(int(np.count_nonzero(error)) for error in errors.values()),
        over_tolerance=sum(int(np.count_nonzero(error > graph.tolerance)) for error in errors.values()),
        largest_error=max(int(error.max(initial=0)) for error in errors.values()),
        first=min(firsts, key=lambda difference: difference.frame, default=None),
    )
