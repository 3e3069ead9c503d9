"""`npuseal sdk`: qualify a vendor's package as a compiler."""

import contextlib
import datetime as dt
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from rich import filesize
from rich import progress as bars
from rich.console import Console

from npuseal.cli import json_option, print_facts, print_json
from npuseal.cli.options import FILE, sandbox_option
from npuseal.errors import BlockedError, InputError
from npuseal.project import Project
from npuseal.sdk import commands
from npuseal.sdk.evidence import Evidence
from npuseal.sdk.report import format_report
from npuseal.sdk.review import PackageSource
from npuseal.sdk.walk import Progress

PROGRESS_STEP = 1 << 22
archive_argument = click.argument("archive", type=FILE)
target_option = click.option("--target", "name", required=True, metavar="NAME", help="The chip to qualify it for.")


@click.group()
def sdk() -> None:
    """Qualify a vendor's package as a compiler."""


@sdk.command()
@archive_argument
@target_option
@click.option("--contract", type=FILE, help="The reviewed pins to hold it to.")
@click.option("--source", default="", metavar="TEXT", help="Where it came from, such as a URL.")
@click.option("--date", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="When it was fetched.")
@click.option("--http", multiple=True, metavar="'NAME: VALUE'", help="A header of the response. May be repeated.")
@click.option("--draft-contract", "draft", type=FILE, help="Write a first contract, for review.")
@click.option("--out", type=FILE, help="Write the evidence.")
@json_option
def inspect(
    archive: Path,
    name: str,
    contract: Path | None,
    source: str,
    date: dt.datetime | None,
    http: tuple[str, ...],
    draft: Path | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Put a package through the seven static gates, running none of it.

    Exit status: 0 statically qualified, 1 refused, 3 blocked.
    """
    target = Project.here().target(name)
    given = PackageSource(location=source, date=date.date() if date else None, http=dict(map(_header, http)))
    evidence = commands.inspect_package(
        archive, target, review_file=contract, source=given, draft=draft, out=out, watch=_progress
    )
    if draft:
        click.echo(f"Wrote {draft}. Review it, fill in what is blank, and give it as --contract.", err=True)
    _conclude(evidence, archive, as_json=as_json)


@sdk.command("compile")
@archive_argument
@target_option
@click.option("--contract", type=FILE, required=True, help="The reviewed pins to hold it to, with its [source].")
@click.option("--out", type=FILE, required=True, help="Write the evidence, for `scons compiler=FILE`.")
@sandbox_option
@json_option
def compile_(archive: Path, name: str, contract: Path, out: Path, sandbox: str, as_json: bool) -> None:
    """Inspect a package again and, if it passes, RUN it once in the sandbox: the eighth gate.

    Exit status: 0 qualified, 1 refused, 3 blocked.
    """
    project = Project.here()
    evidence = commands.compile_package(
        project, archive, project.target(name), review_file=contract, out=out, sandbox=sandbox, watch=_progress
    )
    _conclude(evidence, archive, as_json=as_json)


@sdk.command()
@click.argument("record", metavar="EVIDENCE", type=FILE)
@archive_argument
@click.option("--contract", type=FILE, help="The contract that the evidence was made under.")
@json_option
def verify(record: Path, archive: Path, contract: Path | None, as_json: bool) -> None:
    """Inspect a package from scratch, and compare the result with earlier evidence. It runs nothing.

    Exit status: 0 the evidence is true, whatever its verdict; 1 it is not.
    """
    recorded, fresh = commands.verify_evidence(Project.here(), record, archive, review_file=contract, watch=_progress)
    facts: dict[str, str] = {"recorded": recorded.verdict, "confirmed": fresh.verdict}
    if as_json:
        print_json({"verdict": "pass", **facts})
    else:
        note = "; its compile was not repeated" if recorded.attempt else ""
        print_facts(f"{record} agrees with a new inspection of {archive}{note}", facts)


def _conclude(evidence: Evidence, archive: Path, *, as_json: bool) -> None:
    if as_json:
        print_json(evidence.model_dump(mode="json"))
    else:
        click.echo(format_report(evidence, archive.name))
    if evidence.verdict == "blocked":
        sys.exit(BlockedError.exit_status)


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and name.strip()):
        raise InputError(f"--http: expected 'NAME: VALUE', found {text!r}")
    return name.strip().lower(), value.strip()


@contextlib.contextmanager
def _progress(archive: Path, doing: str) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (doing, bars.BarColumn(), bars.DownloadColumn(), bars.TimeElapsedColumn(), "{task.description}")
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, shown = bar.add_task("", total=archive.stat().st_size if archive.is_file() else None), 0

        def advance(place: int, seen: int) -> None:
            nonlocal shown
            if seen >= shown + PROGRESS_STEP:
                shown = seen
                bar.update(task, completed=place, description=f"{filesize.decimal(seen)} read at all levels")

        yield advance
