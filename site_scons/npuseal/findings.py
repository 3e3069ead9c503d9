"""Findings: what a check refuses, and a user may knowingly accept by its id. This module is light."""

from collections.abc import Iterable

from npuseal.errors import unknown

OTHER_ARITHMETIC, UNCHECKED_DRIVER = "other-arithmetic", "unchecked-driver"
FINDINGS = {
    OTHER_ARITHMETIC: "its results may differ from the chip's reference, within the graph's tolerance",
    UNCHECKED_DRIVER: "the image's own driver has not shown that it loads this repacked NBG rightly",
}


def parse_findings(texts: Iterable[str]) -> tuple[str, ...]:
    """Each text is one id, or several with commas between them."""
    ids = sorted({each.strip().lower() for text in texts for each in text.split(",")} - {""})
    for each in ids:
        if each not in FINDINGS:
            raise unknown("finding", each, FINDINGS)
    return tuple(ids)
