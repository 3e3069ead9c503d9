"""The option of every command that starts vendor code on this machine."""

import click

from npuseal.execution.settings import SANDBOXES

sandbox_option = click.option(
    "--sandbox",
    type=click.Choice(SANDBOXES),
    default=SANDBOXES[0],
    show_default=True,
    help="What isolates vendor code.",
)
