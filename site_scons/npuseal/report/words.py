"""Numbers and names, fit for a sentence or a box."""

from npuseal.text import printable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shorten(text: str, length: int) -> str:
    """The middle goes, since generated names differ at their ends."""
    text, half = printable(text), (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"
