"""The numbers behind the page's bars and tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, ValidationError

from npuseal.bundle.evidence import Evidence
from npuseal.bundle.seal import Bundle
from npuseal.bundle.verify import Verified
from npuseal.conformance.comparison import errors_in_codes
from npuseal.execution.readings import SERIES
from npuseal.nbg import Nbg
from npuseal.nbg.layout import Type
from npuseal.policy.report import Result
from npuseal.policy.rule import Rule
from npuseal.policy.rules import RULES
from npuseal.schema import Model

MAX_VECTORS = 16  # of more, those with the largest errors are listed
KINDS = {
    "interface": (Type.INPUTS, Type.OUTPUTS, Type.DYNAIO_TABLE, Type.DYNAIO_DATA),
    "commands": (Type.OPERATIONS, Type.NN_COMMANDS, Type.TP_COMMANDS, Type.LOAD_STATES, Type.LOAD_STATE_TABLE),
    "shaders": (Type.SHADER_OPERATIONS, Type.SHADER_TABLE, Type.SHADER_CODE),
    "weights": (Type.COEFFICIENT_TABLE, Type.COEFFICIENTS),
}
SECTIONS = {
    f"section {each.value}": (
        " ".join(word if word in {"NN", "TP", "SRAM"} else word.lower() for word in each.name.split("_")),
        next((kind for kind, types in KINDS.items() if each in types), "other"),
    )
    for each in Type
}
Microseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Span:
    name: str
    kind: str
    offset: int
    size: int
    start: float  # this and `share` are percentages of the file
    share: float


@dataclass(frozen=True)
class RuleRow:
    rule: type[Rule]
    results: dict[str, Result]  # by policy

    @property
    def waivers(self) -> dict[str, Result]:
        return {name: result for name, result in self.results.items() if result.status == "waived"}

    @property
    def exemptions(self) -> list[str]:
        return sorted({result.note for result in self.results.values() if result.status == "not-applicable"})


@dataclass(frozen=True)
class VectorRow:
    name: str
    differing: int
    largest: int


@dataclass(frozen=True)
class Errors:
    histogram: list[tuple[str, int, float]]  # an error in codes, how many values have it, and their percentage
    vectors: list[VectorRow]


class Latency(Model):
    mean: Microseconds
    p50: Microseconds
    p95: Microseconds
    p99: Microseconds


@dataclass(frozen=True)
class Timing:
    run: Evidence
    series: dict[str, Latency]

    def percent(self, microseconds: float) -> float:
        return 100 * (microseconds / (max(each.p99 for each in self.series.values()) or 1))


def byte_map(nbg: Nbg) -> list[Span]:
    total, spans = nbg.regions[-1].end, []
    for region in nbg.regions:
        name, kind = SECTIONS.get(region.owner, (region.owner, "other"))
        spans.append(
            Span(name, kind, region.offset, region.size, *(100 * n / total for n in (region.offset, region.size)))
        )
    return spans


def rule_rows(verified: Verified) -> list[RuleRow]:
    """Waived rules come first."""
    rows: dict[str, RuleRow] = {}
    for name, report in verified.reports.items():
        for result in report.results:
            rows.setdefault(result.rule, RuleRow(RULES[result.rule], {})).results[name] = result
    return sorted(rows.values(), key=lambda row: not row.waivers)


def errors(bundle: Bundle) -> Errors | None:
    """Of the sealed run, if there was one."""
    graph, qualification = bundle.graph, bundle.manifest.qualification
    if qualification.ran_on is None:
        return None
    wanted, got = (graph.unpack(graph.outputs, bundle.member(f"vectors/{n}.bin")) for n in ("expected", "observed"))
    each = (errors_in_codes(y, wanted[y.name], got[y.name]) for y in graph.select(graph.outputs))
    table = np.hstack([output.reshape(len(output), -1) for output in each])
    histogram, low = [], 0
    while low <= max(table.max(), 1):  # 0, 1, 2 to 3, 4 to 7...
        high = max(2 * low - 1, 0)
        number = int(np.count_nonzero((low <= table) & (table <= high)))
        histogram.append((f"{low:,} to {high:,}" if high > low else str(low), number, 100 * number / table.size))
        low = high + 1
    rows = [
        VectorRow(name, int(np.count_nonzero(row)), int(row.max()))
        for name, row in zip(qualification.vectors, table, strict=True)
    ]
    return Errors(histogram, sorted(rows, key=lambda row: (-row.largest, -row.differing))[:MAX_VECTORS])


def timings(evidence: Sequence[Evidence]) -> Iterator[Timing]:
    """The last passed bench on each device, hardware first."""
    last = {(each.ran_on, each.device): each for each in evidence if each.mode == "bench" and each.measurements}
    for run in sorted(last.values(), key=lambda each: each.ran_on != "device"):
        found = {label: run.measurements.get(f"{key}_us") for key, label in SERIES.items()}
        try:
            series = {label: Latency.model_validate(each) for label, each in found.items() if each is not None}
        except ValidationError:
            continue  # measurements are free-form; the run is still listed, in its own words
        if series:
            yield Timing(run, series)
