"""`npuseal tools`."""

import click


@click.group()
def tools() -> None:
    """Move the pinned tools."""
