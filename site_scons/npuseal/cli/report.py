"""`npuseal report`."""

from pathlib import Path

import click

from npuseal.cli import print_facts
from npuseal.cli.options import PATH
from npuseal.project import Project


@click.command()
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", required=True, metavar="FILE", type=PATH, help="The page.")
def report(bundle: Path, output: Path) -> None:
    """Write one HTML page for whoever must approve a bundle."""
    from npuseal.report.page import write_report

    found = write_report(Project.here(), bundle, output)
    approval = f"would refuse it: {found.obstacle.message}" if found.obstacle else f"would take it: {found.grounds}"
    print_facts(f"Wrote {output}", {"sha256": found.bundle.digest, "verdict": found.headline, "approve": approval})
