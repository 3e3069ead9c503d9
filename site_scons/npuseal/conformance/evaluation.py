"""What an evaluation found: what `npuseal evaluate` prints, its evidence holds and the report draws.

A signal-to-noise ratio (SNR) is in dB, and None where there is no noise. A share is from 0 to 1.
"""

from typing import Literal

from pydantic import Field

from npuseal.analysis.tables import format_table, name_nodes, short_name
from npuseal.schema import Model, Sha256
from npuseal.text import count, format_facts

WORST = 10
NOT_RUN = "computed on the host; nothing ran on the simulator or on hardware"


Interval = tuple[float, float]


def confidence_interval(right: int, of: int) -> Interval:
    """Wilson's, at 95%."""
    from scipy.stats import binomtest

    low, high = binomtest(right, of).proportion_ci(method="wilson")
    return round(low, 4), round(high, 4)


def decibels(snr_db: float | None) -> str:
    return "exact" if snr_db is None else f"{snr_db:.1f} dB"


class GivenFile(Model):
    name: str
    sha256: Sha256


class InputLoss(Model):
    name: str
    given_as: Literal["floats", "codes"]
    clipped: float  # the share of values beyond the range of its codes
    snr_db: float | None

    def describe(self) -> str:
        if self.given_as == "codes":
            return "given as codes"
        return f"quantised from floats: {decibels(self.snr_db)}, {100 * self.clipped:.3g}% clipped"


class OutputLoss(Model):
    name: str
    snr_db: float | None
    top1_agreement: float | None  # None unless it is one row of class scores

    def describe(self) -> str:
        agreement = "" if self.top1_agreement is None else f", top-1 agreement {self.top1_agreement:.1%}"
        return decibels(self.snr_db) + agreement


class Pair(Model):
    model: float
    bundle: float


class Accuracy(Pair):
    """Of a detector, it is mAP50."""

    output: str
    map50_95: Pair | None = None
    model_interval: Interval | None = None
    bundle_interval: Interval | None = None

    def describe(self) -> str:
        def share(value: float, interval: Interval | None) -> str:
            return f"{value:.1%}" + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")

        if strict := self.map50_95:
            pairs = {"mAP50": self, "mAP50-95": strict}.items()
            return "\n".join(
                f"{x} {100 * y.model:.1f} for the model, {100 * y.bundle:.1f} for the bundle" for x, y in pairs
            )
        model, bundle = share(self.model, self.model_interval), share(self.bundle, self.bundle_interval)
        return f"{model} for the model, {bundle} for the bundle" + ", with 95% confidence" * bool(self.model_interval)


class LayerLoss(Model):
    nodes: tuple[str, ...] = Field(min_length=1)  # all that compute something since the last compared tensors
    ops: tuple[str, ...]
    snr_db: float | None  # with all the error of the layers before it
    own_snr_db: float | None  # if it is given the model's own values

    @property
    def work(self) -> str:
        return "+".join(dict.fromkeys(self.ops))

    @property
    def label(self) -> str:
        return name_nodes(self.nodes)


class Evaluation(Model):
    model: GivenFile
    data: GivenFile
    samples: int
    reference: Literal["chip", "ideal"]
    unmodelled: tuple[str, ...]  # nodes for which the ideal result stood in for the chip's
    inputs: tuple[InputLoss, ...]
    outputs: tuple[OutputLoss, ...]
    accuracy: Accuracy | None
    layers: tuple[LayerLoss, ...]  # in the order in which they are computed
    uncompared: int  # computed tensors that the model does not have, or that the chip never stores
    labels: str = Field(default="", exclude=True)  # what to know of them. Evidence has it only in its summary

    @property
    def worst(self) -> list[tuple[int, LayerLoss]]:
        """The layers that add most error, with their numbers."""
        lossy = [(number, each) for number, each in enumerate(self.layers, 1) if each.own_snr_db is not None]
        return sorted(lossy, key=lambda pair: pair[1].own_snr_db or 0)[:WORST]

    def shortfall(self, least: float) -> str:
        """Empty if there is none. Of several outputs, the one that agrees least counts."""
        agreements = [each.top1_agreement for each in self.outputs if each.top1_agreement is not None]
        what, share = "top-1 agreement", min(agreements, default=0)
        if self.accuracy:
            what, share = "mAP50" if self.accuracy.map50_95 else "accuracy", self.accuracy.bundle
        return f"expected at least {least:.2%} {what}, found {share:.2%}" if share < least else ""

    def facts(self) -> dict[str, str]:
        reference = "the chip's own arithmetic"
        if self.reference == "ideal":
            reference = "the ideal result, as this bundle does not say what the chip computes"
        elif self.unmodelled:
            reference += f", but the ideal result for {count(len(self.unmodelled), 'node')} with no rule"
        facts = {
            "model": short_name(self.model.name),
            "data": f"{short_name(self.data.name)}, {count(self.samples, 'sample')}",
            **({"labels": self.labels} if self.labels else {}),
            "reference": reference,
            "input": "\n".join(f"{short_name(each.name)}: {each.describe()}" for each in self.inputs),
            "output": "\n".join(f"{short_name(each.name)}: {each.describe()}" for each in self.outputs),
        }
        if self.accuracy:
            facts["accuracy"] = self.accuracy.describe()
        tensors = f"{len(self.layers):,} compared; {self.uncompared:,} could not be"
        return facts | {"tensors": tensors, "note": NOT_RUN}

    def describe(self, title: str, more: dict[str, str]) -> str:
        facts = format_facts(title, self.facts() | more)
        if not self.worst:
            return facts
        rows = [[str(n), decibels(x.own_snr_db), decibels(x.snr_db), x.work, x.label] for n, x in self.worst]
        table = format_table([["layer", "own SNR", "SNR so far", "operation", "node"], *rows], ">>><<")
        return f"{facts}\nThe layers that add most error\n{table}"
