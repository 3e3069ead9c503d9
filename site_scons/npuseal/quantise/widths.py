"""Which tensors get 16 bits: the choice that leaves least noise for so many more cycles, as an integer program.

Tensors that share an encoding are one group, and a node computes in the width of its result's group. Where it reads a
group of the other width, a conversion costs cycles, and the value has had only 8 bits.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

NEGLIGIBLE = 1e-5  # the noise that is worth the whole graph's cycles
MAX_BRANCHES = 200


@dataclass(frozen=True)
class Reading:
    """A node of the group `reader` reads the group `source`."""

    source: str
    reader: str
    noise: float  # which goes if both are wide
    cycles: float  # which come if only one is, as a share of the whole graph's


@dataclass(frozen=True)
class Problem:
    """What widening gains and costs.

    Attributes:
        noise: For each group, what goes if it is wide.
        cycles: For each group that may be wide, what it then takes more, as a share of the whole graph's.
        readings: Each place where a conversion could be needed.
        pairs: Groups that must have one width.

    """

    noise: Mapping[str, float]
    cycles: Mapping[str, float]
    readings: Sequence[Reading]
    pairs: Sequence[tuple[str, str]]

    def solve(self, more_cycles: float) -> frozenset[str]:
        """The groups to widen."""
        from scipy import optimize, sparse

        narrow = {name: index for index, name in enumerate(self.noise)}  # 1 if it is, and 0 if it is wide
        count, rows = len(narrow), list[dict[int, int]]()
        # Each reading has two more variables: whether it is noisy, and whether it converts.
        for index, each in enumerate(self.readings):
            a, b, noisy, converts = narrow[each.source], narrow[each.reader], count + 2 * index, count + 2 * index + 1
            rows += [{noisy: 1, a: -1}, {noisy: 1, b: -1}, {converts: 1, a: -1, b: 1}, {converts: 1, a: 1, b: -1}]
        rows += [{narrow[a]: sign, narrow[b]: -sign} for a, b in self.pairs if a != b for sign in (1, -1)]
        noise = _rounded([*self.noise.values(), *(x for each in self.readings for x in (each.noise, 0))])
        saved = [-self.cycles.get(name, 0) for name in narrow]
        cycles = _rounded([*saved, *(x for each in self.readings for x in (0, each.cycles))])
        matrix = sparse.dok_array((len(rows) + 1, len(noise)))
        for number, row in enumerate(rows):
            for column, factor in row.items():
                matrix[number, column] = factor
        is_group = np.arange(len(noise)) < count
        least = np.array([name not in self.cycles for name in narrow] + [False] * 2 * len(self.readings), float)
        found = optimize.milp(
            (np.minimum(noise, 100) + NEGLIGIBLE * cycles) / NEGLIGIBLE,
            integrality=is_group,
            bounds=optimize.Bounds(least, 1),
            constraints=[
                optimize.LinearConstraint(matrix, lb=0),
                optimize.LinearConstraint(cycles, ub=more_cycles + cycles[is_group].sum()),
            ],
            options={"node_limit": MAX_BRANCHES, "mip_rel_gap": 0.01},
        )
        return frozenset(name for name, index in narrow.items() if found.x is not None and found.x[index] < 0.5)

    def left(self, wide: Collection[str]) -> dict[str, float]:
        """For each group that has any, the noise that this choice leaves."""
        noise = {name: each * (name not in wide) for name, each in self.noise.items()}
        for each in self.readings:
            noise[each.source] += each.noise * (each.source not in wide or each.reader not in wide)
        return noise


def _rounded(values: Sequence[float]) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    """So that the last bits of a sum, which differ between processors, decide nothing."""
    return np.array([float(f"{each:.2e}") for each in values])
