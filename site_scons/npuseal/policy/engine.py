"""Apply every rule of a policy to one binary."""

from npuseal.policy.document import Policy
from npuseal.policy.report import Finding, NotApplicableError, Report, Result, Status, UndecidedError
from npuseal.policy.rule import Rule, Subject
from npuseal.schema import sha256


def check(policy: Policy, subject: Subject) -> Report:
    results = tuple(_apply(rule, policy, subject) for rule in policy.rules)
    statuses = {result.status for result in results}
    checked_nothing = statuses == {"not-applicable"}
    return Report(
        policy=policy.name,
        policy_sha256=policy.digest,
        binary_sha256=sha256(subject.elf.data),
        verdict="fail" if "fail" in statuses else "undecided" if "undecided" in statuses or checked_nothing else "pass",
        results=results,
    )


def _apply(rule: Rule, policy: Policy, subject: Subject) -> Result:
    breaches: list[Finding] = []
    doubts: tuple[Finding, ...] = ()
    try:
        for finding in rule.check(subject):
            breaches.append(finding)  # noqa: PERF402 - those found before a doubt must outlive it
    except NotApplicableError as reason:
        if not breaches:
            return Result(rule=rule.id, status="not-applicable", note=str(reason))
    except UndecidedError as doubt:
        doubts = doubt.findings or (Finding(message="it could not be decided"),)
    if not (findings := (*breaches, *doubts)):
        return Result(rule=rule.id, status="pass")
    waivers = [w for w in policy.waivers if w.rule == rule.id and any(w.only in f.message for f in findings)]
    if remaining := tuple(f for f in findings if not any(waiver.only in f.message for waiver in waivers)):
        status: Status = "fail" if remaining[0] in breaches else "undecided"
        return Result(rule=rule.id, status=status, findings=remaining, fix=rule.fix_for(subject))
    return Result(rule=rule.id, status="waived", findings=findings, note="; ".join(w.reason for w in waivers))
