"""Made-up inputs, for where there are no samples."""

from collections.abc import Mapping

import numpy as np

from npuseal.graph.model import Arrays, Graph, Range


def noise(graph: Graph, frames: int, ranges: Mapping[str, Range] | None = None) -> list[Arrays]:
    """Real inputs, from smooth to rough and from their whole range to a small part of it.

    With `ranges`, only the inputs that have one are made. Without, each has the range of its codes.
    """
    random, samples = np.random.default_rng(0), list[Arrays]()
    spans = ranges or {x.name: (-2, 2) if x.is_float else (x.span[0], x.span[1]) for x in graph.select(graph.inputs)}
    for number in range(frames):
        sample = {}
        for x in graph.select([name for name in graph.inputs if name in spans]):
            grain, share = (8, 1, 4, 2)[number % 4], (1, 1, 0.5, 0.125)[(number + number // 4) % 4]
            low, high = spans[x.name]
            coarse = share * random.uniform(low, high, [-(-size // grain) for size in x.shape])
            sample[x.name] = x.rounded(coarse[np.ix_(*(np.arange(size) // grain for size in x.shape))])
        samples.append(sample)
    return samples
