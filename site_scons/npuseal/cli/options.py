"""The options and path types that several commands share. This module is light, as most commands import it."""

from pathlib import Path

import click

from npuseal.execution.settings import SANDBOXES
from npuseal.findings import parse_findings
from npuseal.publish import DEFAULT_PREFIX

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)

accept_option = click.option(
    "--accept",
    multiple=True,
    metavar="ID",
    callback=lambda _context, _option, texts: parse_findings(texts),
    help="A finding that is to refuse nothing.",
)
preprocess_option = click.option(
    "--preprocess", metavar="NAME|FILE.toml", help="How a picture becomes the input: imagenet, letterbox, unit, signed."
)
prefix_option = click.option("--prefix", default=DEFAULT_PREFIX, show_default=True, help="The folder in the image.")
sandbox_option = click.option(
    "--sandbox",
    type=click.Choice(SANDBOXES),
    default=SANDBOXES[0],
    show_default=True,
    help="What isolates vendor code.",
)
trust_option = click.option(
    "--trust", "trust_file", type=PATH, metavar="FILE", help="The trust file. Default: the project's policy/trust.json."
)
