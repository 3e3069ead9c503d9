"""`npuseal sdk`."""

import click


@click.group()
def sdk() -> None:
    """Qualify a vendor's package."""
