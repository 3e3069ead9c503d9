"""Compare two bundles."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from npuseal import files
from npuseal.bundle.diff import Difference, differences
from npuseal.bundle.seal import open_bundle
from npuseal.cli import json_option, print_facts, print_json
from npuseal.cli.options import PATH


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@json_option
def diff(a: Path, b: Path, as_json: bool) -> None:
    """Explain how two bundles differ.

    The exit status is 0 whether or not they do.
    """
    old, new = (open_bundle(files.read(path), str(path)) for path in (a, b))
    identical = old.digest == new.digest
    found = [] if identical else differences(old, new)
    if as_json:
        print_json({"identical": identical, "a": old.digest, "b": new.digest, "differences": list(map(asdict, found))})
    elif identical:
        print_facts(f"{a} and {b} are identical", {"sha256": old.digest})
    else:
        print_facts(f"{a} and {b} differ", {"A": old.digest, "B": new.digest})
        for section, group in groupby(found, lambda each: each.section):
            print_facts(section, {each.item: _describe(each) for each in group})


def _describe(difference: Difference) -> str:
    if difference.a is None:
        return f"only in B: {difference.b}"
    if difference.b is None:
        return f"only in A: {difference.a}"
    return difference.note or f"{difference.a} -> {difference.b}"
