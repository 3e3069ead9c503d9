"""What the benchmarks share: time a command, and print a figure beside its goal."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# Users' Pythons cache their bytecode.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


class Cost(NamedTuple):
    seconds: float
    mib: float  # the peak of its largest process


def once(command: Sequence[str | Path], folder: Path, statuses: Sequence[int] = (0,)) -> Cost:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in statuses:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read().decode()}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def median(run: Callable[[int], Cost], times: int = 5) -> Cost:
    return medians([run], times)[0]


def medians(runs: Sequence[Callable[[int], Cost]], times: int = 5) -> list[Cost]:
    """They take turns, so that a slow minute costs each the same. The first round only warms the caches."""
    rounds = [[run(number) for run in runs] for number in range(times + 1)][1:]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def report(work: str, figure: str, goal: str, *, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {work}: {figure} (goal: {goal})", flush=True)


def new_project(folder: Path) -> Path:
    once(["npuseal", "init", folder], Path.cwd())
    return folder
