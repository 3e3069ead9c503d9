"""What reads what in a model, and an order to run it in, while parts take the place of nodes."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx_ir as ir

from npuseal.frontends.onnx.values import names_of, reads_of

Unit = ir.Node | int  # one of the model's nodes, or the number of a part
Rank = tuple[int, ...]


class Flow:
    def __init__(self, nodes: Sequence[ir.Node], outputs: Collection[str]) -> None:
        self.outputs = outputs
        self.ranks: dict[Unit, Rank] = {node: (index,) for index, node in enumerate(nodes)}
        self.reads: dict[Unit, list[str]] = {}
        self.writes: dict[Unit, list[str]] = {}
        self.producers: dict[str, Unit] = {}
        self.readers: dict[str, set[Unit]] = defaultdict(set)
        for node in nodes:
            self._link(node, reads_of(node), names_of(node.outputs))

    def needed(self) -> list[Unit]:
        """The units that the model's outputs depend on, each after those that it reads from."""
        names, units = set(self.outputs), []
        for unit in sorted(self.ranks, key=self.ranks.__getitem__, reverse=True):
            if not names.isdisjoint(self.writes[unit]):
                names.update(self.reads[unit])
                units.append(unit)
        return units[::-1]

    def schedule(self) -> list[Unit]:
        """`needed`, with the nodes in few runs. Each is as late as can be, so weights stay with their readers."""
        depths: dict[Unit, int] = {}  # from the end: even for a node, odd for a part
        for unit in reversed(units := self.needed()):
            depth = max((depths.get(each, 0) for name in self.writes[unit] for each in self.readers[name]), default=0)
            depths[unit] = depth + (depth % 2 != isinstance(unit, int))
        return sorted(units, key=lambda unit: -depths[unit])

    def makes_cycle(self, members: Collection[Unit], reads: Sequence[str], writes: Sequence[str]) -> bool:
        _, early = self._early_readers(members, reads, writes)
        return any(self.producers.get(name) in early for name in reads)

    def join(self, part: int, members: Collection[Unit], reads: Sequence[str], writes: Sequence[str]) -> None:
        """Put one part in the place of `members`. It must make no cycle."""
        rank, early = self._early_readers(members, reads, writes)
        for unit in members:
            del self.ranks[unit]
            for name in self.reads[unit]:
                self.readers[name].discard(unit)
        self._link(part, reads, writes)
        # These sort straight after `rank`, even before what an earlier part put there.
        for index, unit in enumerate([part, *sorted(early, key=self.ranks.__getitem__)]):
            self.ranks[unit] = (*rank, -part, index)

    def _early_readers(
        self, members: Collection[Unit], reads: Sequence[str], writes: Sequence[str]
    ) -> tuple[Rank, set[Unit]]:
        """Where a part can run, and what depends on it yet comes no later. Only that stretch is searched."""
        producers = [self.ranks[self.producers[name]] for name in reads if name in self.producers]
        rank = max([min(self.ranks[unit] for unit in members), *producers])
        early, names = set(), list(writes)
        while names:
            for unit in self.readers[names.pop()]:
                if unit not in members and unit not in early and self.ranks[unit] <= rank:
                    early.add(unit)
                    names += self.writes[unit]
        return rank, early

    def _link(self, unit: Unit, reads: Sequence[str], writes: Sequence[str]) -> None:
        self.reads[unit], self.writes[unit] = list(reads), list(writes)
        self.producers |= dict.fromkeys(writes, unit)
        for name in reads:
            self.readers[name].add(unit)
