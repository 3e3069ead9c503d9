"""A report as SARIF 2.1.0, for code-scanning tools."""

from typing import Any
from urllib.parse import quote

from npuseal import __version__
from npuseal.policy.report import Finding, Report, Result
from npuseal.policy.rules import RULES

KINDS = {"pass": "pass", "not-applicable": "notApplicable"}


def to_sarif(report: Report, binary: str) -> dict[str, Any]:
    rules = [
        {
            "id": rule.id,
            "shortDescription": {"text": rule.proves},
            "fullDescription": {"text": f"{rule.proves} It cannot see: {rule.cannot_see}"},
            "help": {"text": rule.fix},
        }
        for rule in (RULES[result.rule] for result in report.results)
    ]
    results = [
        _result(result, finding, binary)
        for result in report.results
        for finding in result.findings or [Finding(message=result.note or RULES[result.rule].proves)]
    ]
    return {
        "version": "2.1.0",
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "runs": [{"tool": {"driver": {"name": "npuseal", "version": __version__, "rules": rules}}, "results": results}],
    }


def _result(result: Result, finding: Finding, binary: str) -> dict[str, Any]:
    physical: dict[str, Any] = {"artifactLocation": {"uri": quote(finding.file or binary)}}
    if finding.address is not None:
        physical["address"] = {"absoluteAddress": finding.address}
    if finding.line is not None:
        physical["region"] = {"startLine": finding.line}
    logical = {"logicalLocations": [{"name": finding.function, "kind": "function"}]} if finding.function else {}
    waiver = {"suppressions": [{"kind": "external", "justification": result.note}]} if result.status == "waived" else {}
    return {
        "ruleId": result.rule,
        "kind": KINDS.get(result.status, "fail"),
        "level": "none" if result.status in KINDS else "error",
        "message": {"text": f"{finding.describe()} {result.fix}".strip()},
        "locations": [{"physicalLocation": physical, **logical}],
        "properties": {"status": result.status},
        **waiver,
    }
