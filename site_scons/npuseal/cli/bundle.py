"""Look at sealed bundles."""

from pathlib import Path

import click

from npuseal.bundle.evidence import evidence_folder, is_claim_unbacked
from npuseal.cli import json_option, print_facts, print_json
from npuseal.cli.options import PATH
from npuseal.conformance.results import findings_in
from npuseal.execution.evidence import read_evidence
from npuseal.project import Project


@click.command()
@click.argument("bundle", type=PATH)
@json_option
def verify(bundle: Path, as_json: bool) -> None:
    """Repeat every static check from a bundle's bytes."""
    verified = Project.here().verified(bundle)
    digest, manifest = verified.bundle.digest, verified.bundle.manifest
    not_checked = list(verified.not_checked)
    if manifest.qualification.ran_on == "device" and is_claim_unbacked(
        verified.bundle, read_evidence(evidence_folder(bundle))
    ):
        not_checked.append(f"its claim to have run on a device: {evidence_folder(bundle)} has no record of that run")
    if as_json:
        reports = {name: report.model_dump(mode="json") for name, report in verified.reports.items()}
        print_json(
            {
                "verdict": "pass",
                "digest": digest,
                "manifest": manifest.model_dump(mode="json"),
                "links": [each.as_json() for each in verified.bundle.links],
                "findings": sorted({each.finding for each in findings_in(verified.bundle.results)}),
                "policy": reports,
                "not_checked": not_checked,
                "newer_rules": verified.newer_rules,
            }
        )
        return
    waived = [
        f"{r.rule} ({r.note})" for each in verified.reports.values() for r in each.results if r.status == "waived"
    ]
    policy = f"passes {', '.join(each.policy for each in verified.reports.values())}" + (
        f"; waived: {', '.join(waived)}" if waived else ""
    )
    title = f"Verified {bundle}: {manifest.graph} for {manifest.target}{manifest.qualification.warning}"
    more = {"newer rules": ", ".join(verified.newer_rules), "not checked": "\n".join(not_checked)}
    print_facts(
        title, {"sha256": digest, "policy": policy, **verified.bundle.facts()} | {k: v for k, v in more.items() if v}
    )
