"""`npuseal conan`."""

import shlex
from pathlib import Path

import click

from npuseal.cli import print_facts
from npuseal.cli.options import FOLDER, PATH, trust_option
from npuseal.project import Project


@click.group()
def conan() -> None:
    """Hand an approved bundle to an application that is built with Conan."""


@conan.command()
def profile() -> None:
    """Print a Conan host profile for AArch64, with npuseal's own cross compiler."""
    from npuseal.tools.board_packages import host_profile

    click.echo(host_profile(), nl=False)


@conan.command()
@click.argument("bundle", type=PATH)
@click.option("--out", required=True, type=FOLDER, metavar="DIR", help="A new folder for the recipe.")
@trust_option
def export(bundle: Path, out: Path, trust_file: Path | None) -> None:
    """Write an approved bundle as a Conan recipe, with a test_package."""
    from npuseal.publish import conan_package

    reference = conan_package.export(Project.here(), bundle, out, trust_file)
    following = f"npuseal conan profile > aarch64 && conan create {shlex.quote(str(out))} --profile:host ./aarch64"
    print_facts(f"Wrote the recipe of {reference} in {out}", {"next": following})
