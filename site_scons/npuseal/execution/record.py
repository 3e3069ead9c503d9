"""Run one mode once, and keep evidence of however it ends."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from npuseal.bundle.evidence import Evidence, Mode
from npuseal.devices.device import place_of
from npuseal.errors import InputError, NpusealError
from npuseal.execution.evidence import now, write_evidence
from npuseal.execution.modes import Modes, Result
from npuseal.execution.settings import VIRTUAL
from npuseal.execution.vendor import WrongResultsError
from npuseal.text import count

NOT_HARDWARE = "these figures are QEMU's and the simulator's, and say nothing about hardware"


def run_and_record(modes: Modes, mode: Mode, work: Callable[[], Result], folder: Path) -> tuple[Evidence, Path]:
    device = modes.logging_device.device
    facts: dict[str, Any] = {
        "bundle": modes.subject.digest,
        "time": now(),
        "mode": mode,
        "ran_on": None,
        "device": modes.context.settings.device,
    }
    try:
        facts |= {"ran_on": place_of(device), "device": device.description}
        result = work()
    except InputError:
        raise
    except NpusealError as error:
        facts["verdict"] = "wrong" if isinstance(error, WrongResultsError) else "failed"
        path = write_evidence(folder, Evidence(**facts, summary={"reason": error.message}))
        error.hint = f"{error.hint}\nThe failure is recorded in {path}".lstrip()
        raise
    record = result.outcome.record
    comparison = result.comparison
    found = [f"{count(comparison.frames, 'frame')}, {comparison.describe()}"] if comparison else []
    summary: dict[str, str] = {mode: "; ".join(found + ([result.unjudged.describe()] if result.unjudged else []))}
    if comparison and comparison.differing:
        summary["allowed"] = modes.subject.describe_allowance(mode)
    if modes.context.settings.device == VIRTUAL and modes.subject.stand_in:
        summary["which"] = modes.subject.stand_in
    summary |= result.summary
    facts["verdict"] = "unjudged" if result.unjudged else "pass"
    if mode == "soak":
        summary["temperature"] = _temperatures(record.get("temperature") or {})
    if result.measurements and facts["ran_on"] == "simulator":
        summary["note"] = NOT_HARDWARE
    evidence = Evidence(
        **facts, comparison=comparison, measurements=result.measurements, summary=summary, record=record
    )
    return evidence, write_evidence(folder, evidence)


def _temperatures(readings: dict[str, dict[str, float]]) -> str:
    before, after = readings.get("before", {}), readings.get("after", {})
    changes = [f"{zone} {before[zone]:.1f} to {after[zone]:.1f} °C" for zone in before if zone in after]
    return ", ".join(changes) or "no sensor"
