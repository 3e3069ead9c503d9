"""What a policy found. A bundle seals one report for each of its binaries."""

from typing import Literal

from npuseal.errors import RefusedError
from npuseal.schema import Model, Sha256

Status = Literal["pass", "fail", "undecided", "not-applicable", "waived"]


class Finding(Model):
    message: str
    address: int | None = None
    function: str | None = None
    instruction: str | None = None
    file: str | None = None
    line: int | None = None

    def describe(self) -> str:
        place = [f"at {self.address:#x}"] if self.address is not None else []
        place += [f"in {self.function}"] if self.function else []
        place += [f"{self.file}:{self.line}"] if self.file else []
        evidence = ": ".join(filter(None, [" ".join(place), self.instruction]))
        return f"{self.message} ({evidence})" if evidence else self.message


class UndecidedError(Exception):
    """The rule applies, and cannot be shown to hold. That fails."""

    def __init__(self, *findings: Finding | str) -> None:
        super().__init__()
        self.findings = tuple(Finding(message=each) if isinstance(each, str) else each for each in findings)


class NotApplicableError(Exception):
    """There is nothing here that the rule is about."""


class Result(Model):
    rule: str
    status: Status
    findings: tuple[Finding, ...] = ()
    fix: str = ""
    note: str = ""  # why the rule does not apply, or the waiver's reason

    @property
    def failed(self) -> bool:
        return self.status in {"fail", "undecided"}


class Report(Model):
    format: Literal[1] = 1
    policy: str
    policy_sha256: Sha256
    binary_sha256: Sha256
    verdict: Literal["pass", "fail", "undecided"]
    results: tuple[Result, ...]

    def require_pass(self, source: str) -> None:
        if self.verdict != "pass":
            failures = [result for result in self.results if result.failed]
            lines = [f"  {r.rule} ({r.status}): {finding.describe()}" for r in failures for finding in r.findings[:5]]
            fixes = "\n".join(f"{result.rule}: {result.fix}" for result in failures)
            raise RefusedError("\n".join([f"{source} does not pass the {self.policy} policy", *lines]), fixes)
