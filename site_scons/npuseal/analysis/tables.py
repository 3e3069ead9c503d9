"""Tables for a terminal, whose rows are named after a graph's nodes."""

from collections.abc import Sequence

from npuseal.text import shorten

NAME_LENGTH = 49


def short_name(name: str) -> str:
    return shorten(name.replace("\n", "\\n"), NAME_LENGTH)


def name_nodes(names: Sequence[str]) -> str:
    first, *others = names
    return short_name(first) + f" and {len(others):,} more" * bool(others)


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """The first row is the heading. `alignments` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, alignments, widths, strict=True) for row in rows)
    return "\n".join("".join(f"  {text:{side}{width}}" for text, side, width in row).rstrip() for row in cells)
