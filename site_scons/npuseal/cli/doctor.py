"""`npuseal doctor`."""

import sys
from dataclasses import asdict

import click

from npuseal.cli import json_option, print_json
from npuseal.cli.options import sandbox_option
from npuseal.execution.doctor import diagnose
from npuseal.project import Project


@click.command()
@sandbox_option
@json_option
def doctor(sandbox: str, as_json: bool) -> None:
    """Check this machine and project; name each cause and its fix."""
    results = diagnose(Project.here(), sandbox)
    healthy = all(result.ok for result in results)
    if as_json:
        print_json({"verdict": "pass" if healthy else "fail", "checks": [asdict(result) for result in results]})
    else:
        for result in results:
            click.echo(f"{'ok' if result.ok else 'FAIL':6}{result.check:9}{result.found}")
            if result.fix:
                click.echo(f"{'':15}{result.fix}")
    sys.exit(0 if healthy else 1)
