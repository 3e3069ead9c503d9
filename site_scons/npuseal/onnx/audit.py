"""A placement as a report: a verdict on every node, and the way to get more of them onto the NPU."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import onnx_ir as ir

from npuseal.frontends.onnx.values import QUANTISE, kind, label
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


def audit(placement: Placement, target: Target) -> Audit:
    source, verdicts = placement.source, _verdicts(placement, target)
    nodes = [NodeReport(name, op, "folded", "it gives a constant, or no output needs it") for op, name in source.folded]
    nodes += [NodeReport(label(node), kind(node), *verdicts[node]) for node in placement.survey.nodes]
    parts = [
        PartReport(p.candidate.name, p.verified.bundle.digest, list(map(label, p.nodes)), p.inputs, p.outputs)
        for p in placement.parts
    ]
    counts = {place: sum(node.place == place for node in nodes) for place in get_args(Place)}
    commands = list(_commands(placement, verdicts))
    return Audit(source.name, target.name, counts, nodes, parts, list(_bundles(placement)), commands, source.notes)


def _verdicts(placement: Placement, target: Target) -> dict[ir.Node, Verdict]:
    flow, survey, needed = placement.flow, placement.survey, set(placement.flow.needed())
    verdicts: dict[ir.Node, Verdict] = {node: ("cpu", reason, None) for node, reason in survey.refusals.items()}
    for node in survey.supported:
        verdicts |= dict.fromkeys(placement.members([node]), ("supported", "", None))
        verdicts[node] = ("supported", _why_not_placed(placement, node, target), None)
    for number, part in enumerate(placement.parts):
        verdicts |= dict.fromkeys(placement.members(part.nodes), ("approved", "", number))
    # What is left only gives an encoding. A DQ goes with its readers, unless one of them is on the CPU.
    for node in (each for each in reversed(survey.nodes) if each not in verdicts):
        readers = [each for each in node.outputs[0].consumers() if each in verdicts]
        if node not in needed:
            verdicts[node] = verdicts[readers[0]]
        elif kind(node) == QUANTISE:
            verdicts[node] = ("cpu", "it quantises a value that is on the CPU", None)
        elif node.outputs[0].name in flow.outputs or any(verdicts[each][0] == "cpu" for each in readers):
            verdicts[node] = ("cpu", "its real values are needed on the CPU", None)
        else:
            verdicts[node] = ("supported", "", None)
    return verdicts


def _why_not_placed(placement: Placement, node: ir.Node, target: Target) -> str:
    if candidate := placement.unapproved.get(node):
        return f"{candidate.name} matches, but does not count: {candidate.problem}"
    if node in placement.obstacles:
        candidate, obstacle = placement.obstacles[node]
        return f"{candidate.name} matches, but {obstacle}"
    op = placement.survey.supported[node].nodes[0].op
    if op not in target.proven_operations and target.needs_device_evidence:
        return f"no bundle matches, and {op} is not proven on {target.name}"
    return "no bundle matches"


def _bundles(placement: Placement) -> Iterator[BundleReport]:
    counts = Counter(part.candidate for part in placement.parts)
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


def _commands(placement: Placement, verdicts: dict[ir.Node, Verdict]) -> Iterator[str]:
    """One for each region of supported nodes that can be a part just as it is, the largest first."""
    survey, stem = placement.survey, re.sub(r"[^A-Za-z0-9]+", "_", Path(placement.source.name).stem).strip("_")[:40]
    free = {node for node in survey.supported if verdicts[node][0] == "supported" and node not in placement.unapproved}
    indexes = {node: index for index, node in enumerate(survey.nodes)}
    for region in sorted(survey.regions(free), key=lambda region: -region.cost):
        command = survey.command(region, f"{stem or 'part'}_{indexes[region.nodes[0]]}")
        if command and not placement.obstacle(set(region.nodes), region.inputs, region.outputs):
            yield command
