"""What reads what in a model, and an order to run it in, while parts take the place of nodes."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.nodes import kind, reads_of
from npuseal.frontends.onnx.source import OnnxModel

Rank = tuple[int, ...]


class Flow:
    """A unit is a node, numbered as in the source, or a part, numbered after the nodes."""

    def __init__(self, source: OnnxModel) -> None:
        self.outputs, self.constants = set(source.outputs), dict(source.constants)
        self.nodes = [self._settled(source, node) for node in source.nodes]
        self.reads = [reads_of(node) for node in self.nodes]
        self.writes = [list(filter(None, node.output)) for node in self.nodes]
        self.ranks: dict[int, Rank] = {unit: (unit,) for unit in range(len(self.nodes))}
        self.ranks = {unit: (unit,) for unit in self.needed()}
        self.producers: dict[str, int] = {}
        self.readers: dict[str, set[int]] = defaultdict(set)
        for unit in self.ranks:
            self._link(unit)

    def is_part(self, unit: int) -> bool:
        return unit >= len(self.nodes)

    def is_a(self, unit: int, op: str) -> bool:
        return not self.is_part(unit) and kind(self.nodes[unit]) == op

    def needed(self) -> list[int]:
        """The units that the model's outputs depend on, each after those that it reads from."""
        names, units = set(self.outputs), []
        for unit in sorted(self.ranks, key=self.ranks.__getitem__, reverse=True):
            if not names.isdisjoint(self.writes[unit]):
                names.update(self.reads[unit])
                units.append(unit)
        return units[::-1]

    def schedule(self) -> list[int]:
        """`needed`, with the nodes in few runs. Each is as late as can be, so weights stay with their readers."""
        depths: dict[int, int] = {}  # from the end: even for a node, odd for a part
        for unit in reversed(units := self.needed()):
            depth = max((depths.get(each, 0) for name in self.writes[unit] for each in self.readers[name]), default=0)
            depths[unit] = depth + (depth % 2 != self.is_part(unit))
        return sorted(units, key=lambda unit: -depths[unit])

    def makes_cycle(self, members: Collection[int], reads: Sequence[str], writes: Sequence[str]) -> bool:
        _, early = self._early_readers(members, reads, writes)
        return any(self.producers.get(name) in early for name in reads)

    def join(self, members: Collection[int], reads: Sequence[str], writes: Sequence[str]) -> int:
        """Put one part in the place of `members`. It must make no cycle."""
        rank, early = self._early_readers(members, reads, writes)
        for unit in members:
            del self.ranks[unit]
            for name in self.reads[unit]:
                self.readers[name].discard(unit)
        part = len(self.reads)
        self.reads.append(list(reads))
        self.writes.append(list(writes))
        self._link(part)
        # These sort straight after `rank`, even before what an earlier part put there.
        for place, unit in enumerate([part, *sorted(early, key=self.ranks.__getitem__)]):
            self.ranks[unit] = (*rank, -part, place)
        return part

    def _early_readers(
        self, members: Collection[int], reads: Sequence[str], writes: Sequence[str]
    ) -> tuple[Rank, set[int]]:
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

    def _link(self, unit: int) -> None:
        self.producers |= dict.fromkeys(self.writes[unit], unit)
        for name in self.reads[unit]:
            self.readers[name].add(unit)

    def _settled(self, source: OnnxModel, node: NodeProto) -> NodeProto:
        """Exporters compute a Reshape's sizes from other tensors, which would then seem to be needed."""
        if kind(node) != "Reshape" or not (shape := source.shape(node.output[0])) or len(node.input) < 2:
            return node
        name = source.unused_name(f"{node.output[0]}/shape")
        self.constants[name] = np.array(shape, np.int64)
        return NodeProto(op_type="Reshape", name=node.name, input=[node.input[0], name], output=node.output)
