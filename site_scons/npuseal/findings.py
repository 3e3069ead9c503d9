"""Findings: what a check refuses, and a user may knowingly accept by its id. This module is light."""

from collections.abc import Iterable
from typing import NamedTuple

from npuseal.errors import unknown


class Finding(NamedTuple):
    meaning: str
    advice: str


WRONG_TRANSLATION, UNJUDGED_TRANSLATION = "wrong-translation", "unjudged-translation"
LOST_OUTPUT, GUESSED_RANGE, ODD_SAMPLES = "lost-output", "guessed-range", "odd-samples"
CONSTANT_OUTPUTS, UNKNOWN_ENGINES = "constant-outputs", "unknown-engines"
OTHER_ARITHMETIC, UNCHECKED_DRIVER = "other-arithmetic", "unchecked-driver"

FINDINGS = {
    WRONG_TRANSLATION: Finding(
        "An operator's translation gives other values than the model's own runtime",
        "Write that operator in another way, or end the graph before it with --outputs.",
    ),
    UNJUDGED_TRANSLATION: Finding(
        "The model's own runtime cannot run it, so nothing shows that the graph is the model",
        "Export the model again, in a form that its runtime takes.",
    ),
    LOST_OUTPUT: Finding(
        "Quantisation leaves an output, or a part of one, less than 10 dB above its error",
        "Check that the samples are like real inputs. Then try a larger budget, or the method float16.",
    ),
    GUESSED_RANGE: Finding(
        "A tensor's range is not known from the model or from samples, so real inputs may be cut off",
        "Give real samples of the inputs: calibrate=DATA, or for `npuseal import`, --calibrate DATA.",
    ),
    ODD_SAMPLES: Finding(
        "A sample is far larger than the others, or the samples do not vary, so the ranges are not real ones",
        "Prepare every sample as the application will, and leave out any that is not like a real input.",
    ),
    CONSTANT_OUTPUTS: Finding(
        "Every vector has the same outputs, so a runner that computed nothing would pass",
        "Add real inputs to the graph's vectors/ folder. For a model, vectors=samples seals a few of your samples.",
    ),
    UNKNOWN_ENGINES: Finding(
        "The compiler's log does not show which engine runs each node, so no node can be held to an exact rule",
        "`npuseal trace` judges each node against the ideal result.",
    ),
    OTHER_ARITHMETIC: Finding(
        "The results may differ from the chip's reference, within the graph's tolerance",
        "Another compiler may choose other kernels, which round otherwise.",
    ),
    UNCHECKED_DRIVER: Finding(
        "The image's own driver has not shown that it loads this repacked NBG rightly",
        "Try the bundle on the board first.",
    ),
}


def parse_findings(texts: Iterable[str]) -> tuple[str, ...]:
    """Each text is one id, or several with commas between them."""
    ids = sorted({each.strip().lower() for text in texts for each in text.split(",")} - {""})
    for each in ids:
        if each not in FINDINGS:
            raise unknown("finding", each, FINDINGS)
    return tuple(ids)
