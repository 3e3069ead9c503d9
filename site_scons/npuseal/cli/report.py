"""`npuseal report`."""

from pathlib import Path

import click

from npuseal import files
from npuseal.cli import print_facts
from npuseal.errors import InputError, RefusedError
from npuseal.project import Project


@click.command()
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, metavar="FILE", type=click.Path(path_type=Path), help="The page.")
def report(bundle: Path, output: Path) -> None:
    """Write one HTML page for whoever must approve a bundle."""
    from npuseal.report.page import page
    from npuseal.report.review import Refused, review

    if output.exists() and not output.is_file():
        raise InputError(f"{output}: expected a file for the page, found a folder or device", "Try -o report.html.")
    if output.exists() and output.stat().st_size and not _is_page(output):
        raise InputError(f"{output}: the page would replace a file that is no page", "Try -o report.html.")
    found = review(Project.here(), bundle)
    files.write(output, page(found).encode())
    if isinstance(found, Refused):
        raise RefusedError(found.error.message, f"{found.error.hint}\nWrote {output}, which says so.".lstrip())
    approval = f"would refuse it: {found.obstacle.message}" if found.obstacle else f"would take it: {found.grounds}"
    print_facts(f"Wrote {output}", {"sha256": found.bundle.digest, "verdict": found.headline, "approve": approval})


def _is_page(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(14).lower() == b"<!doctype html"
