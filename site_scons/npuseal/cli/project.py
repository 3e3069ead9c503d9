"""Start a project, and build in one."""

import os
import sys
from pathlib import Path

import click

from npuseal import files
from npuseal.errors import InputError
from npuseal.project import DEFAULTS, GRAPH_FILE, Project


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
def init(folder: Path) -> None:
    """Start a project with an SConstruct and graphs/erf_mask."""
    contents = {name: files.read(DEFAULTS / name) for name in ("SConstruct", f"graphs/erf_mask/{GRAPH_FILE}")}
    if existing := [name for name in contents if (folder / name).exists()]:
        raise InputError(f"{folder} already has {' and '.join(existing)}", "Choose another folder.")
    if not (folder / ".gitignore").exists():
        contents[".gitignore"] = b"/build/\n/dist/\n*.key\n"
    for name, content in contents.items():
        files.write(folder / name, content)
    click.echo(f"Started a project in {folder}. Next, in that folder: scons graph=erf_mask")


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def build(arguments: tuple[str, ...]) -> None:
    """Run scons in this project, with the same arguments."""
    root = Project.here().root
    if not (root / "SConstruct").is_file():
        raise InputError(f"there is no SConstruct in {root} or above it", "Start a project with `npuseal init DIR`.")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "SCons", "-Q", "-D", *arguments])  # noqa: S606
