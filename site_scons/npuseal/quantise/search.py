"""Search for the encodings that keep most of a float graph, within a budget of cycles.

Ranges and weights are fitted to most of the samples. Each choice of widths is then compiled by the vendor, which gives
its cycles and its arithmetic, and is judged by the chip's reference on the other samples.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.profile import Profile
from npuseal.backend.chip.reference import Reference
from npuseal.conformance.fidelity import is_scores, outputs_of
from npuseal.conformance.quantisation import LOST_DB
from npuseal.conformance.results import Choice
from npuseal.errors import RefusedError
from npuseal.graph.builder import GraphBuilder
from npuseal.graph.model import Arrays, Encoding, Graph, Node, Range, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle
from npuseal.progress import counted, progress
from npuseal.quantise.encodings import encoded, fitting, group_of, lacking, usual_type, with_own_encodings
from npuseal.quantise.legalise import finish
from npuseal.quantise.ranges import MARGIN, useful_ranges
from npuseal.quantise.sensitivity import decibels, importance, weigh_constants, weigh_tensors
from npuseal.quantise.statistics import observe
from npuseal.quantise.weights import round_layer
from npuseal.quantise.widths import Problem, Reading
from npuseal.targets.target import Target
from npuseal.text import count

ENOUGH_DB, WORTHWHILE_DB = 35, 0.5  # no more cycles are spent beyond the first, or to gain less than the second
HARMFUL = 10 ** (-25 / 10)  # an input or output is widened only if 8 bits there cost so much
RUINOUS = 10 ** (-18 / 10)  # a single cost that justifies the shaders, for float16 or for per-channel weights
HEADROOM = 1.5  # of a 16-bit range, beyond what the samples reached
FIRST_SHARE, MAX_CHOICES = 1 / 4, 6  # of the budget beyond the 8-bit graph
WEIGHED_WORK = 1e10  # multiplications, over all the samples that are weighed
LEAST_WEIGHED = 24  # fewer samples are weighed again with other random signs, under which errors cancel otherwise


class Chip(Protocol):
    """The vendor's compiler, as `conformance.probes.Prober` offers it."""

    @property
    def target(self) -> Target: ...
    def estimate(self, graph: Graph) -> tuple[Profile, Arithmetic]: ...
    def naming_the_node(self, graph: Graph) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Candidate:
    graph: Graph
    arithmetic: Arithmetic
    notes: list[str]
    choice: Choice
    wide: frozenset[str]


class Search:
    """`samples` has every input, state too. `held_out` may be the frames of a stream."""

    def __init__(self, graph: Graph, samples: Sequence[Arrays], held_out: Sequence[Arrays], chip: Chip) -> None:
        self.graph, self.held_out, self.chip, self.dtype = graph, held_out, chip, usual_type(graph)
        self.notes: list[str] = []
        self.groups = {x.name: group_of(graph, x.name) for x in graph.tensors if not x.is_constant}
        free = [name for name in lacking(graph) if self.groups[name] == name]
        spreads, self._moments = observe(graph, samples)
        self.factors = importance(graph, spreads)
        self.ranges = useful_ranges(graph, {name: spreads[name].range for name in free})
        work = sum(operation_of(n).cost(graph.by_name[n.outputs[0]], *graph.operands(n)) for n in graph.nodes)
        few = max(LEAST_WEIGHED, min(len(samples), int(WEIGHED_WORK / work), 200))
        weighed = [samples[index * len(samples) // few] for index in range(few)]
        self.sensitivities, self._channels = weigh_tensors(graph, weighed, self.factors, self.ranges)
        self.narrow: dict[str, Encoding] = {}  # for each group that is free
        self.costs: dict[str, float] = {}  # of that
        for name, each in self.sensitivities.items():
            best, clipping = each.best_range(self.ranges[name], self._may_clip(name))
            self.narrow[name] = fitting(*best, self.dtype)
            self.costs[name] = clipping + each.cost(self.narrow[name])
        self.rounded = {node.name: self._rounded(node) for node in counted(graph.nodes, "rounding weights")}
        self.weight_costs = weigh_constants(graph, weighed, self.factors, self.rounded)

    def run(self, budget: float, *, may_keep_per_channel: bool) -> tuple[Candidate, list[Candidate]]:
        """The best, and all that were judged."""
        seen, most = [self._judged(frozenset(), *self._plain)], budget * self._plain[1].cycles
        try:
            seen += self._widened(budget) if budget > 1 and seen[0].choice.snr_db < ENOUGH_DB else ()
            if (best := _best(seen, most)).choice.snr_db <= LOST_DB:
                seen += self._last_resorts(best.wide, may_keep_per_channel=may_keep_per_channel)
        except RefusedError as error:
            self.notes.append(f"the search ended early, at a choice that cannot be compiled: {error.message}")
        return _best(seen, most), seen

    def _widened(self, budget: float) -> Iterator[Candidate]:
        """The cycles of layers do not quite add up, so the share of the budget to plan with is found by halving."""
        share, fits, too_slow, tried = FIRST_SHARE, 0.0, math.inf, {frozenset[str](): True}
        for _ in range(MAX_CHOICES):
            if (wide := self._problem.solve(share * (budget - 1))) not in tried:
                made, profile, arithmetic = self._compiled(wide)
                tried[wide] = profile.cycles <= budget * self._plain[1].cycles
                if tried[wide]:
                    yield (latest := self._judged(wide, made, profile, arithmetic))
                    if latest.choice.snr_db >= ENOUGH_DB:
                        return
            fits, too_slow = (share, too_slow) if tried[wide] else (fits, share)
            share = min(2 * share, 1, (fits + too_slow) / 2)

    def _last_resorts(self, wide: frozenset[str], *, may_keep_per_channel: bool) -> Iterator[Candidate]:
        """Both run on the shader cores."""
        left = self._problem.left(wide)
        halves = [name for name in self.ranges if left[name] + self._wide_cost(name) > RUINOUS]
        kept = [name for name, cost in self.weight_costs.items() if cost > RUINOUS and may_keep_per_channel]
        for resort in filter(any, (((), kept), (halves, ()))):
            yield self._judged(wide, *self._compiled(wide, *resort))

    @cached_property
    def _plain(self) -> tuple[tuple[Graph, list[str]], Profile, Arithmetic]:
        made = self._made(())
        with self.chip.naming_the_node(made[0]):
            return made, *self.chip.estimate(made[0])

    @cached_property
    def _problem(self) -> Problem:
        graph, groups, plain = self.graph, self.groups, self._plain[1]
        stateless = {x for x in (*graph.inputs, *graph.outputs) if all(x not in pair for pair in graph.state)}
        fixed = {groups[x] for x in stateless if self.costs.get(groups[x], 0) < HARMFUL}
        fixed |= {groups[node.outputs[0]] for node in graph.nodes if not operation_of(node).has_int16}
        (_, profile, arithmetic), before = self._compiled(self.ranges.keys() - fixed), _cycles_by_node(plain)
        slow = {node.name for node in profile.on_shaders(graph)} - {node.name for node in plain.on_shaders(graph)}
        unfit = {*arithmetic.unmodelled, *slow}
        fixed |= {groups[node.outputs[0]] for node in graph.nodes if node.name in unfit}
        after, (each_time, each_value) = _cycles_by_node(profile), self._conversion_cycles()
        noise, cycles, readings = dict.fromkeys(groups.values(), 0.0), Counter[str](), []
        readers = [(x, node) for node in graph.nodes for x in dict.fromkeys(node.inputs) if x in groups]
        readers = [(x, node) for x, node in readers if groups[x] != groups[node.outputs[0]]]
        shares = Counter([*(groups[x] for x, _ in readers), *(groups[y] for y in graph.outputs)])
        for node in graph.nodes:
            noise[groups[node.outputs[0]]] += self.weight_costs.get(node.name, 0)
            cycles[groups[node.outputs[0]]] += max(after[node.name] - before[node.name], 0)
        for y in graph.outputs:
            noise[groups[y]] += self.costs.get(groups[y], 0) / shares[groups[y]]
        for x, node in readers:
            cost = self.costs.get(groups[x], 0) / shares[groups[x]]
            if operation_of(node).converts_width:
                noise[groups[x]] += cost
            else:
                converting = (each_time + each_value * graph.by_name[x].size) / plain.cycles
                readings.append(Reading(groups[x], groups[node.outputs[0]], cost, converting))
        free = {name: cycles[name] / plain.cycles for name in self.ranges if name not in fixed}
        return Problem(noise, free, readings, [(groups[x], groups[y]) for x, y in graph.state])

    def _conversion_cycles(self) -> tuple[float, float]:
        """What this chip takes for each conversion, and for each value of it."""
        builder, many = GraphBuilder("conversions"), (1, 64, 32, 32)
        for name, shape in (("few", (1, 8)), ("many", many)):
            builder.input(f"{name}/narrow", shape, fitting(0, 1, "uint8"))
            builder.node("Requantize", [f"{name}/narrow"], {name: fitting(0, 1, "int16")})
        cycles = _cycles_by_node(self.chip.estimate(builder.build(["few", "many"]))[0])
        return cycles["few"], (cycles["many"] - cycles["few"]) / math.prod(many)

    def _compiled(
        self, wide: Collection[str], halves: Collection[str] = (), per_channel: Collection[str] = ()
    ) -> tuple[tuple[Graph, list[str]], Profile, Arithmetic]:
        made = self._made(wide, halves, per_channel)
        return made, *self.chip.estimate(made[0])

    def _made(
        self, wide: Collection[str], halves: Collection[str] = (), per_channel: Collection[str] = ()
    ) -> tuple[Graph, list[str]]:
        progress.info("trying a choice with %s", count(len(wide), "wide tensor"))
        graph, groups = self.graph, self.groups
        readers = (groups[n.outputs[0]] for x in groups if groups[x] in halves for n in graph.consumers[x])
        encodings = self.narrow | {name: self._wide(name) for name in wide}
        encodings |= {name: Encoding(dtype="float16") for name in (*halves, *readers) if name in self.narrow}
        constants = []
        for node in (each for each in graph.nodes if encodings.get(groups[each.outputs[0]], self._own(each)).bits == 8):
            constants += (
                self._rounded(node, is_per_channel=True) if node.name in per_channel else self.rounded[node.name]
            )
        exclusive = (each for each in constants if graph.sole_consumer(each.name))
        narrow = {x: self.narrow[group] for x, group in groups.items() if group in self.narrow}
        return finish(with_own_encodings(graph.with_tensors(exclusive), encodings), narrow)

    def _judged(
        self, wide: frozenset[str], made: tuple[Graph, list[str]], profile: Profile, arithmetic: Arithmetic
    ) -> Candidate:
        graph, notes = made
        found = outputs_of(graph, Reference(graph, arithmetic), counted(self.held_out, "judging a choice"))
        costs, agreements = [], []
        for theirs, ours in zip(self._expected, found, strict=True):
            errors = (
                (theirs[y] - each) * self.factors[y] if y in self.factors else theirs[y] != each
                for y, each in ours.items()
            )
            costs.append(sum(float(np.square(each).sum()) for each in errors))
            agreements += [
                theirs[y].argmax() == ours[y].argmax() for y in ours if len(ours) == 1 and is_scores(graph.by_name[y])
            ]
        choice = Choice(
            cycles=profile.cycles,
            wide_nodes=sum(graph.by_name[node.outputs[0]].bits == 16 for node in graph.nodes),
            snr_db=round(decibels(float(np.mean(costs))), 1),
            top1_agreement=round(float(np.mean(agreements)), 4) if agreements else None,
        )
        return Candidate(graph, arithmetic, notes, choice, wide)

    @cached_property
    def _expected(self) -> list[Arrays]:
        return list(outputs_of(self.graph, Oracle(self.graph), self.held_out))

    def _own(self, node: Node) -> Encoding:
        return self.graph.by_name[node.outputs[0]]

    def _rounded(self, node: Node, *, is_per_channel: bool = False) -> list[Tensor]:
        """Its float constants in 8 bits, as they are if it is narrow."""
        graph = self.graph
        if node.name in self._moments:
            x = self.narrow.get(self.groups[node.inputs[0]], graph.by_name[node.inputs[0]])
            x = x.model_copy(update={"dtype": self.narrow.get(self.groups[node.outputs[0]], self._own(node)).dtype})
            is_per_channel |= self.chip.target.takes_per_channel
            return (
                round_layer(
                    graph, node, self._moments[node.name], x, self._channels[node.name], is_per_channel=is_per_channel
                )
                if x.bits == 8
                else []
            )
        floats = [x for x in graph.select(node.inputs[: operation_of(node).first_bias]) if x.is_constant and x.is_float]
        return [encoded(x, fitting(x.codes.min(), x.codes.max(), self.dtype)) for x in floats]

    def _wide(self, name: str) -> Encoding:
        low, high = self.ranges[name]
        return fitting(HEADROOM * low, HEADROOM * high, "int16")

    def _wide_cost(self, name: str) -> float:
        return self.sensitivities[name].cost(self._wide(name))

    def _may_clip(self, group: str) -> tuple[bool, bool]:
        """Where a reader saturates, its gradient says nothing of a large step. An output's peak is often its answer."""
        members = [name for name, each in self.groups.items() if each == group]
        readers = [n for x in members for n in self.graph.consumers[x] if self.groups[n.outputs[0]] != group]
        if any(x in self.graph.outputs for x in members) or any(n.op in {"Softmax", "ArgMax", "Exp"} for n in readers):
            return False, False
        limits: list[Range] = [operation_of(node).useful_range(MARGIN) for node in readers]
        return all(math.isinf(low) for low, _ in limits), all(math.isinf(high) for _, high in limits)


def _best(seen: Sequence[Candidate], most_cycles: float) -> Candidate:
    allowed = [each for each in seen if each.choice.cycles <= most_cycles]
    good = min(max(each.choice.snr_db for each in allowed) - WORTHWHILE_DB, ENOUGH_DB)
    return min((each for each in allowed if each.choice.snr_db >= good), key=lambda each: each.choice.cycles)


def _cycles_by_node(profile: Profile) -> Counter[str]:
    cycles = Counter[str]()
    for layer in profile.layers:
        cycles.update(dict.fromkeys(layer.nodes, layer.cycles // max(len(layer.nodes), 1)))
    return cycles
