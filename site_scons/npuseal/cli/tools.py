"""`npuseal tools`."""

from pathlib import Path

import click

from npuseal.cli import json_option, print_facts, print_json
from npuseal.cli.options import FILE
from npuseal.tools import Tool, transfer

file_argument = click.argument("file", type=FILE)


@click.group()
def tools() -> None:
    """Move the pinned tools to a machine without a network."""


@tools.command()
@file_argument
@click.option("--only", multiple=True, type=click.Choice(list(map(str, Tool))), help="Save this tool; can be repeated.")
@json_option
def save(file: Path, only: tuple[str, ...], as_json: bool) -> None:
    """Write the tools to FILE, first fetching any that are missing."""
    chosen = [tool for tool in Tool if tool in only or not only]
    digest, size = transfer.save(file, chosen), file.stat().st_size
    if as_json:
        print_json({"verdict": "pass", "tools": chosen, "size": size, "sha256": digest})
    else:
        following = f"npuseal tools restore FILE --sha256 {digest}"
        print_facts(f"saved {file}", {"tools": ", ".join(chosen), "size": f"{size:,} bytes", "next": following})


@tools.command()
@file_argument
@click.option("--sha256", metavar="DIGEST", help="What `save` printed. Without it, the file's origin is not checked.")
@json_option
def restore(file: Path, sha256: str | None, as_json: bool) -> None:
    """Check the tools in FILE, and add those that this machine lacks."""
    found = transfer.restore(file, sha256)
    restored, kept = [tool for tool in found if found[tool]], [tool for tool in found if not found[tool]]
    if as_json:
        print_json({"verdict": "pass", "restored": restored, "kept": kept, "sha256_checked": sha256 is not None})
        return
    unchecked = "not checked: without --sha256, a change made on purpose would pass"
    facts = {
        "restored": restored and f"{', '.join(restored)}: the pinned recipes, with files that match Conan's manifests",
        "kept": kept and f"{', '.join(kept)}: here already",
        "origin": unchecked if sha256 is None else "the file has the SHA-256 that you gave",
    }
    print_facts(f"read {file}", {label: text for label, text in facts.items() if text})
