"""The record of an inspection: canonical JSON, the same for one package on any machine."""

from typing import Literal

from pydantic import model_validator

from npuseal.errors import RefusedError
from npuseal.sandbox.limits import Limits
from npuseal.schema import Bytes, Model, Name, Sha256, canonical, parse_json
from npuseal.sdk.closure import GraphPath
from npuseal.sdk.gates import GATES, Gate
from npuseal.sdk.inventory import Inventory
from npuseal.sdk.review import Checksum, PackageSource
from npuseal.targets.target import Chip, HostCompiler

Verdict = Literal["blocked", "statically qualified", "qualified"]


class Ledger(Model):
    compiler_calls: int = 0
    container_registrations: int = 0
    container_runs: int = 0
    device_calls: int = 0
    nbgs_generated: int = 0


class Output(Checksum):
    text: str  # its beginning


class Attempt(Model):
    """The one isolated compile."""

    graph_sha256: Sha256
    program_sha256: Sha256
    sandbox: str
    environment: dict[str, str]
    limits: Limits
    status: int | None  # None if the wall-time limit ended it
    stdout: Output
    stderr: Output
    files: dict[str, Checksum]


class Evidence(Model):
    format: Literal[1] = 1
    verdict: Verdict
    target: Name
    chip: Chip
    minimums: HostCompiler
    source: PackageSource
    contract_sha256: Sha256 | None
    gates: tuple[Gate, ...]
    ledger: Ledger = Ledger()
    request: str | None  # what to ask the vendor for, when blocked
    graph_path: GraphPath | None
    profile: str | None
    inventory: Inventory
    attempt: Attempt | None = None

    @model_validator(mode="after")
    def _is_coherent(self) -> "Evidence":
        if tuple(gate.name for gate in self.gates) != GATES or self.verdict != verdict_of(self.gates):
            raise ValueError("expected the eight gates, and the verdict that follows from them")
        if self.verdict != "blocked" and not (
            self.graph_path and {*self.graph_path.paths, self.profile} <= self.inventory.files.keys()
        ):
            raise ValueError("expected the hashes of the graph path and the profile")
        if (self.gates[-1].status == "blocked") != (self.attempt is None):
            raise ValueError("expected an attempt if, and only if, the last gate was tried")
        return self


def verdict_of(gates: tuple[Gate, ...]) -> Verdict:
    *static, last = (gate.status for gate in gates)
    if set(static) != {"pass"} or last == "fail":
        return "blocked"
    return "qualified" if last == "pass" else "statically qualified"


def parse_evidence(data: Bytes, source: str) -> Evidence:
    evidence = parse_json(Evidence, data, source)
    if canonical(evidence) != data:
        raise RefusedError(f"{source}: expected canonical JSON, as npuseal wrote it", "Make the evidence again.")
    return evidence


def differences(recorded: Evidence, fresh: Evidence) -> list[str]:
    """The fields of `recorded` that a new inspection does not bear out. It cannot speak for a compile."""
    if recorded.attempt:
        compiled = {key: getattr(fresh, key) for key in ("verdict", "ledger", "request", "attempt")}
        recorded = recorded.model_copy(update={**compiled, "gates": (*recorded.gates[:-1], fresh.gates[-1])})
    return [key for key, value in recorded if value != getattr(fresh, key)]
