"""Judge and summarise the four numbers that soak and bench send after each frame."""

from typing import Any

import numpy as np

from npuseal.errors import RefusedError
from npuseal.graph.model import Array
from npuseal.text import count

CHECKPOINT = 1000
WARM_UP = 100
MIN_TICKS = 10  # in a typical sample, or its error is over a tenth
SERIES = {"cpu": "CPU table", "run": "Run() alone", "total": "copy, run, read"}

Findings = tuple[dict[str, Any], dict[str, str]]  # for programs, and for people


def fnv1a(data: bytes, digest: int = 0xCBF29CE484222325) -> int:
    for octet in data:
        digest = ((digest ^ octet) * 0x100000001B3) & 0xFFFFFFFFFFFFFFFF
    return digest


def judge_soak(inputs: bytes, outputs: bytes, readings: Array) -> Findings:
    """The runner's digests must be those of the inputs that it was to make and the outputs that were compared."""
    frames = len(readings)
    ends = [*range(CHECKPOINT, frames, CHECKPOINT), frames]
    for column, (kind, data) in enumerate({"inputs": inputs, "outputs": outputs}.items()):
        size, digest = len(data) // frames, fnv1a(b"")
        for start, end in zip([0, *ends], ends, strict=False):
            if (digest := fnv1a(data[start * size : end * size], digest)) != (found := int(readings[end - 1, column])):
                raise RefusedError(
                    f"after {count(end, 'frame')}: expected {kind} of digest {digest:016x}, found {found:016x}"
                )
    # From the first checkpoint, since a driver allocates as it warms up.
    first, last = (int(readings[end - 1, 2]) for end in (ends[0] if len(ends) > 1 else 1, frames))
    seconds = int(readings[-1, 3]) / 1e6
    return (
        {"checkpoints": len(ends), "memory_kib": last, "memory_growth_kib": last - first, "cpu_seconds": seconds},
        {
            "checkpoints": f"{len(ends)} of {len(ends)} match",
            "memory": f"a peak of {last:,} KiB, which grew by {last - first:,} KiB",
            "CPU time": f"{seconds:.2f} s",
        },
    )


def judge_bench(readings: Array, *, has_cpu_path: bool) -> Findings:
    tick = int(readings[0, 3])
    measurements: dict[str, Any] = {"clock_ns": tick, "cold_us": int(readings[0, 2]) / 1000}
    summary = {"cold": f"{measurements['cold_us']:,.1f} µs", SERIES["cpu"]: "none for this graph"}
    for column, (key, label) in enumerate(SERIES.items()):
        if key == "cpu" and not has_cpu_path:
            continue
        samples = readings[1 + WARM_UP :, column]
        if (median := np.median(samples)) < MIN_TICKS * max(tick, 1):
            raise RefusedError(
                f"the clock is too coarse: it ticks every {tick:,} ns, and {label} took {median:,.0f} ns"
            )
        figures = {"mean": samples.mean(), **{f"p{rank}": np.percentile(samples, rank) for rank in (50, 95, 99)}}
        measurements[f"{key}_us"] = {name: round(float(value) / 1000, 3) for name, value in figures.items()}
        summary[label] = ", ".join(f"{name} {value / 1000:,.1f}" for name, value in figures.items()) + " µs"
    return measurements, summary
