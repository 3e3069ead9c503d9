"""`npuseal device`."""

import click


@click.group()
def device() -> None:
    """Look at a live device."""
