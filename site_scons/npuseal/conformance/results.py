"""What a check can find. Only `Exact` and `Within` pass. A user may accept a `Wrong` or `Unjudged` that has an id."""

from collections.abc import Collection, Iterable
from typing import Annotated, Literal

from pydantic import Field

from npuseal.errors import RefusedError
from npuseal.findings import FINDINGS
from npuseal.preprocess import Folded, Preprocess
from npuseal.schema import Model, Sha256
from npuseal.text import count

Link = Literal["translation", "quantisation", "rounding", "compilation"]


class Exact(Model):
    result: Literal["exact"] = "exact"
    detail: str

    def describe(self) -> str:
        return f"exact: {self.detail}"


class Within(Model):
    result: Literal["within"] = "within"
    bound: float
    unit: Literal["codes", "relative", "dB"]
    detail: str

    def describe(self) -> str:
        return self.detail


class Wrong(Model):
    result: Literal["wrong"] = "wrong"
    where: str
    finding: str = ""

    def describe(self) -> str:
        return f"WRONG: {self.where}"


class Unjudged(Model):
    result: Literal["unjudged"] = "unjudged"
    why: str
    finding: str = ""

    def describe(self) -> str:
        return f"NOT JUDGED: {self.why}"


Result = Annotated[Exact | Within | Wrong | Unjudged, Field(discriminator="result")]

WRITTEN = Exact(detail="the graph is as its author wrote it")


class OutputFidelity(Model):
    """How near one output is to the original model's. A signal-to-noise ratio is None where there is no noise."""

    name: str
    snr_db: float | None  # over all the samples, or of the median one if that is less
    worst_db: float | None
    worst_sample: int
    cosine: float
    top1_agreement: float | None = None  # of a classifier


class Fidelity(Model):
    """The whole graph's distance from the original model, end to end."""

    samples: int
    are_made_up: bool
    are_held_out: bool = False  # from what the quantiser fitted to
    against: str = "the original model"
    reference: Literal["ideal", "chip"]
    outputs: tuple[OutputFidelity, ...]

    @property
    def worst(self) -> OutputFidelity:
        return min(self.outputs, key=lambda each: float("inf") if each.snr_db is None else each.snr_db)

    def describe(self) -> str:
        kind = "made-up input" if self.are_made_up else "held-out sample" if self.are_held_out else "sample"
        worst, samples = self.worst, count(self.samples, kind)
        if worst.snr_db is None:
            return f"equal to {self.against} on {samples}"
        text = f"{worst.snr_db:.1f} dB from {self.against} on {samples}, cosine {worst.cosine:.4f}"
        text += f", {worst.worst_db:.1f} dB on the worst" if self.samples > 1 else ""
        text += f", in {worst.name!r}, the furthest of {len(self.outputs)} outputs" * (len(self.outputs) > 1)
        agreements = [each.top1_agreement for each in self.outputs if each.top1_agreement is not None]
        return text + "".join(f"; top-1 agreement {each:.1%}" for each in agreements[:1] if not self.are_made_up)


class Choice(Model):
    """A choice of widths that the quantiser's search judged, on samples that it did not fit to."""

    cycles: int  # the vendor's estimate
    wide_nodes: int
    snr_db: float
    top1_agreement: float | None = None
    is_chosen: bool = False

    def describe(self) -> str:
        agreement = "" if self.top1_agreement is None else f", top-1 agreement {self.top1_agreement:.1%}"
        return (
            f"{count(self.wide_nodes, 'node')} in 16 bits, {count(self.cycles, 'cycle')}, {self.snr_db} dB{agreement}"
        )


class Source(Model):
    """What an import saw of the first two links. It holds no sample, only their hash."""

    format: Literal[1] = 1
    model: Sha256 | None = None  # None if the graph is its author's own, or was edited since
    samples: Sha256 | None = None
    graph: Sha256 | None = None  # the digest of the graph that was imported
    float_inputs: tuple[str, ...] = ()  # that the model took as floats, and the graph takes as codes
    preprocess: Preprocess | None = None  # for the graph's own input
    folded: Folded | None = None
    stream: str = ""  # the model's time axis, if the graph takes a frame of it at a time
    translation: Result = WRITTEN
    quantisation: tuple[Result, ...] = (WRITTEN,)
    fidelity: Fidelity | None = None
    choices: tuple[Choice, ...] = ()
    accepted: tuple[str, ...] = ()  # findings

    @property
    def results(self) -> tuple[Result, ...]:
        return self.translation, *self.quantisation

    def facts(self) -> dict[str, str]:
        facts = {"translation": self.translation.describe(), "quantisation": worst_of(self.quantisation).describe()}
        return facts | self.use()

    def use(self) -> dict[str, str]:
        """How well it serves, and how it is to be fed."""
        facts = {"end to end": self.fidelity, "preprocess": self.preprocess}
        return {label: each.describe() for label, each in facts.items() if each}

    def after_editing(self) -> "Source":
        """What still holds. An edit may have cured a finding, but nothing has shown that."""
        edited = Exact(detail="the graph is as its author edited it, and no longer compared with the model")
        return Source(
            float_inputs=self.float_inputs,
            preprocess=self.preprocess,
            folded=self.folded,
            stream=self.stream,
            translation=worst_of([edited, *findings_in([self.translation])]),
            quantisation=(edited, *findings_in(self.quantisation)),
            accepted=self.accepted,
        )


def worst_of(results: Iterable[Result]) -> Result:
    return max(results, key=lambda each: ("exact", "within", "unjudged", "wrong").index(each.result))


def findings_in(results: Iterable[Result]) -> list[Wrong | Unjudged]:
    return [each for each in results if isinstance(each, Wrong | Unjudged) and each.finding]


def require_accepted(
    subject: str, results: Iterable[Result], accepted: Collection[str], how: str = "accept={0}"
) -> tuple[str, ...]:
    """Returns the ids of the findings among `results`. `how` says how ids are given, with `{0}` in their place."""
    findings = findings_in(results)
    if refused := [each for each in findings if each.finding not in accepted]:
        lines = [f"{each.finding}: {each.describe().partition(': ')[2]}" for each in refused]
        ids = ",".join(dict.fromkeys(each.finding for each in refused))
        hint = "\n".join(dict.fromkeys(FINDINGS[each.finding].advice for each in refused if each.finding in FINDINGS))
        raise RefusedError("\n  ".join([subject, *lines]), f"{hint}\nTo go on all the same: {how.format(ids)}".lstrip())
    return tuple(sorted({each.finding for each in findings}))
