"""A placement as a report: a verdict on every node, and the way to get more of them onto the NPU."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, kind, label
from npuseal.frontends.onnx.regions import ImportOptions
from npuseal.onnx.candidates import CandidateBundle
from npuseal.onnx.placement import Placement
from npuseal.targets.target import Target

Place = Literal["approved", "supported", "cpu", "folded"]
Verdict = tuple[Place, str, int | None]


@dataclass(frozen=True)
class NodeReport:
    name: str
    op: str
    place: Place
    reason: str = ""
    part: int | None = None  # an index into the audit's `parts`


@dataclass(frozen=True)
class PartReport:
    bundle: str
    sha256: str
    nodes: list[str]  # without the Qs and DQs
    inputs: dict[str, str]
    outputs: dict[str, list[str]]


@dataclass(frozen=True)
class BundleReport:
    bundle: str
    approved: bool
    parts: int
    reason: str  # why it has no part


@dataclass(frozen=True)
class Audit:
    model: str
    target: str
    counts: dict[Place, int]
    nodes: list[NodeReport]
    parts: list[PartReport]
    bundles: list[BundleReport]
    commands: list[str]
    notes: list[str]

    def describe(self) -> str:
        lines = [f"{self.model} on {self.target}: " + ", ".join(f"{n} {place}" for place, n in self.counts.items())]
        for node in self.nodes:
            detail = node.reason if node.part is None else f"part {node.part}, {self.parts[node.part].bundle}"
            lines.append(f"  {node.place:11}{node.op} {node.name!r}{': ' * bool(detail)}{detail}")
        lines += [f"{each.bundle}: {each.reason or f'approved, {each.parts} part(s)'}" for each in self.bundles]
        lines += [f"note: {note}" for note in self.notes]
        if self.commands:
            lines += ["To make graphs of supported nodes, to build and approve:", *(f"  {c}" for c in self.commands)]
        return "\n".join(lines)


def audit(placement: Placement, target: Target, options: ImportOptions | None = None) -> Audit:
    source, verdicts = placement.source, _verdicts(placement, target)
    unused: Verdict = ("folded", "no output needs it, once the shapes are known", None)
    nodes = [NodeReport(label(node), kind(node), "folded", "it gives a constant") for node in source.folded]
    nodes += [NodeReport(label(n), kind(n), *verdicts.get(unit, unused)) for unit, n in enumerate(source.nodes)]
    parts = [
        PartReport(
            p.candidate.name, p.verified.bundle.digest, [label(source.nodes[u]) for u in p.nodes], p.inputs, p.outputs
        )
        for p in placement.parts.values()
    ]
    counts = {place: sum(node.place == place for node in nodes) for place in get_args(Place)}
    commands = list(_commands(placement, verdicts, options or ImportOptions(source.names)))
    return Audit(source.name, target.name, counts, nodes, parts, list(_bundles(placement)), commands, source.notes)


def _verdicts(placement: Placement, target: Target) -> dict[int, Verdict]:
    flow = placement.flow
    verdicts: dict[int, Verdict] = {unit: ("cpu", reason, None) for unit, reason in placement.refusals.items()}
    for unit in placement.groups:
        verdicts |= dict.fromkeys(placement.members([unit]), ("supported", "", None))
        verdicts[unit] = ("supported", _why_not_placed(placement, unit, target), None)
    for number, part in enumerate(placement.parts.values()):
        verdicts |= dict.fromkeys(placement.members(part.nodes), ("approved", "", number))
    # A DQ goes with its readers, unless one of them is on the CPU.
    needed = set(flow.needed())
    for number, part in enumerate(placement.parts.values()):
        for producer in (
            flow.producers[name] for unit in part.nodes for name in flow.reads[unit] if name in flow.producers
        ):
            if flow.is_a(producer, DEQUANTISE) and producer not in needed:
                verdicts[producer] = ("approved", "", number)
    for unit in needed - verdicts.keys() - placement.parts.keys():
        name = flow.writes[unit][0]
        if flow.is_a(unit, QUANTISE):
            verdicts[unit] = ("cpu", "it quantises a value that is on the CPU", None)
        elif name in flow.outputs or not all(each in placement.groups for each in flow.readers[name]):
            verdicts[unit] = ("cpu", "its real values are needed on the CPU", None)
        else:
            verdicts[unit] = ("supported", "", None)
    return verdicts


def _why_not_placed(placement: Placement, unit: int, target: Target) -> str:
    if candidate := placement.unapproved.get(unit):
        return f"{candidate.name} matches, but does not count: {candidate.problem}"
    if unit in placement.obstacles:
        candidate, obstacle = placement.obstacles[unit]
        return f"{candidate.name} matches, but {obstacle}"
    unproven = {node.op for node in placement.groups[unit].nodes}.difference(target.proven_operations)
    if unproven and target.needs_device_evidence:
        return f"no bundle matches, and {min(unproven)} is not proven on {target.name}"
    return "no bundle matches"


def _bundles(placement: Placement) -> Iterator[BundleReport]:
    counts = Counter(part.candidate for part in placement.parts.values())
    obstacles = dict(placement.obstacles.values())
    matching = {*placement.unapproved.values(), *obstacles}

    def reason(candidate: CandidateBundle) -> str:
        if not candidate.approved:
            return f"{'matches, but ' * (candidate in matching)}does not count: {candidate.problem}"
        if candidate in obstacles:
            return f"approved and matches, but {obstacles[candidate]}"
        if candidate.graph and candidate.graph.is_contract:
            return "approved, but a bare contract has no nodes to match"
        return "approved, but matches no nodes that are free"

    for candidate in placement.candidates:
        yield BundleReport(
            candidate.name, bool(candidate.approved), counts[candidate], "" if counts[candidate] else reason(candidate)
        )


def _commands(placement: Placement, verdicts: dict[int, Verdict], options: ImportOptions) -> Iterator[str]:
    """One for each region of supported nodes that can be a part just as it is, the largest first."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", Path(placement.source.name).stem).strip("_")[:40] or "part"
    free = {unit for unit in placement.groups if verdicts[unit][0] == "supported" and unit not in placement.unapproved}
    for region in sorted(placement.survey.regions(free), key=lambda region: -region.cost):
        command = placement.survey.command(region, f"{stem}_{region.units[0]}", options)
        if command and not placement.obstacle(set(region.units), region.inputs, region.outputs):
            yield command
