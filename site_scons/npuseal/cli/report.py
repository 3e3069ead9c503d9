"""`npuseal report`."""

import click


@click.command()
def report() -> None:
    """Write one HTML page."""
