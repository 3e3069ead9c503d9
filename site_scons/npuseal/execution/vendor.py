"""Run the two programs, and believe nothing about the result that was not seen: status 0 alone proves nothing."""

import itertools
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from npuseal import files
from npuseal.backend import faults
from npuseal.bundle.members import ORIGINAL, TWIN
from npuseal.conformance.comparison import Comparison, compare
from npuseal.devices.device import Device, Task, nbg_written
from npuseal.errors import BlockedError, RefusedError
from npuseal.graph.model import Graph, Node
from npuseal.graph.timeouts import is_large, work_of
from npuseal.nbg import Nbg
from npuseal.nbg.layout import V1_20
from npuseal.nbg.repack import as_the_simulator_reads
from npuseal.progress import progress
from npuseal.sandbox import Limits, Outcome
from npuseal.schema import Bytes, sha256
from npuseal.targets.target import Target

logger = logging.getLogger(__name__)

SHARED_WORK, MAX_PARTS = 1_000_000, 8  # multiplications in a frame; simulators at once

ALARMING = re.compile(r"^E \[|error|exception|assert|fail|cannot|not support|invalid", re.IGNORECASE)
UNKNOWN_CHIP = b"Warning: not found GPU configuration"
NO_MEMORY = b"Failed to allocate enough memory"


class UnknownChipError(BlockedError):
    """The simulator took another chip for the one that it was given, so its failure says nothing of the program."""


class WrongResultsError(RefusedError):
    """The runner ran to its end, and gave other values than it should."""


@dataclass(frozen=True)
class LoggingDevice:
    """A device whose every run leaves a log."""

    device: Device
    logs: Path
    records: dict[str, object] = field(default_factory=dict)  # of the sandbox or live device, by run
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def execute(self, name: str, task: Task) -> Outcome:
        outcome = self.device.execute(task)
        self.records[name], self.outcomes[name] = outcome.record, outcome
        record = {
            "command": task.command,
            "device": self.device.description,
            "limits": task.limits.model_dump(),
            "status": outcome.status,
            "files": {path: sha256(content) for path, content in sorted(outcome.files.items())},
        }
        files.write(self.logs / f"{name}.json", json.dumps(record, indent=2).encode())
        files.write(self.logs / f"{name}.log", _printed(task, outcome))
        if outcome.status != 0:
            if UNKNOWN_CHIP in _printed(task, outcome):
                raise UnknownChipError("the simulator does not know the target's chip.name")
            if NO_MEMORY in _printed(task, outcome) and self.device.origin == "simulator":
                limit = f"limit.memory_mib, which is {task.limits.memory_mib}"
                raise BlockedError(f"{self.device.description} ran out of its emulated memory", f"Raise {limit}.")
            raise self.failure(name, task, outcome, outcome.ending)
        return outcome

    def failure(self, name: str, task: Task, outcome: Outcome, reason: str) -> RefusedError:
        message = f"`{' '.join(task.command)}` failed on {self.device.description}: {reason}"
        lines = lines_that_matter(_printed(task, outcome))
        return RefusedError("\n  ".join([message, *lines]), f"The whole log is {self.logs / name}.log")


def lines_that_matter(log: bytes) -> list[str]:
    """The vendor's first complaint is the cause; what follows it is mostly echo. Our own last word comes last."""
    lines = [re.sub(r"[^ -~]", "", line).strip() for line in log.decode(errors="replace").splitlines()]
    lines = [re.sub(r"\[/\S*/", "[", line)[:300] for line in lines if line]
    return list(dict.fromkeys([*list(filter(ALARMING.search, lines))[:2], *lines[-1:]]))


def compile_task(
    program: Bytes,
    limits: Limits,
    libraries: Mapping[str, Bytes] | None = None,
    chip_faults: Sequence[str] = (),
    nodes: Sequence[Node] = (),
    *,
    is_export: bool = False,
) -> Task:
    staged = {"bin/compile": program, **(libraries or {})}
    task = Task(staged, ["bin/compile", "--a1"], limits, fetch=True, profile=True, is_export=is_export)
    return replace(task, environment=faults.switches(chip_faults, nodes))


def compile_once(logging_device: LoggingDevice, name: str, task: Task) -> bytes:
    outcome = logging_device.execute(name, task)
    try:
        return nbg_written(outcome, task.command[1].removeprefix("--"))
    except RefusedError as error:
        raise logging_device.failure(name, task, outcome, error.message) from None


def compile_twice(logging_device: LoggingDevice, task: Task) -> bytes:
    """Two separate processes must give the same NBG. This is a check of determinism, never a retry.

    Only the first is profiled, so the second shows that this changed nothing.
    """
    tasks = {"a1": task, "a2": replace(task, command=["bin/compile", "--a2"], profile=False)}

    def attempt(name: str) -> bytes:
        return compile_once(logging_device, name, tasks[name])

    progress.info("the vendor's compiler is running, twice")
    if logging_device.device.is_exclusive:  # one graph at a time, and nothing more after a failure
        first, second = map(attempt, ("a1", "a2"))
    else:
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(attempt, ("a1", "a2"))
    if first != second:
        files.write(logging_device.logs / "a1.nb", first)
        files.write(logging_device.logs / "a2.nb", second)
        raise RefusedError(
            f"two compiles of one graph gave different NBGs: {sha256(first)} and {sha256(second)}",
            f"A compiler that does not repeat itself cannot be audited. Both files are in {logging_device.logs}.",
        )
    return first


def simulator_obstacle(nbg: Nbg, target: Target, *, has_twin: bool) -> str | None:
    """Why the simulator cannot run an NBG, as far as that is known without starting it."""
    if "simulator" not in target.origins:
        return f"the target {target.name} does not accept the simulator"
    if nbg.version > V1_20:
        return f"the simulator cannot load NBG version {nbg.version:#010x}"
    if not (nbg.is_simulation_mode or has_twin or target.simulator_runs_export):
        return f"the simulator cannot run what was compiled for the real chip of {target.name}, and there is no twin"
    return None


def runner_task(members: Mapping[str, Bytes], mode: str, limits: Limits, stdin: bytes = b"") -> Task:
    """`members` are named as in a bundle."""
    staged = {name: each for name, each in members.items() if name in {"bin/run", "graph.nb"} or name[:4] == "lib/"}
    simulated = members.get(TWIN) or members.get(ORIGINAL) or as_the_simulator_reads(members["graph.nb"])
    swapped = b"" if simulated == members["graph.nb"] else bytes(simulated)
    return Task(staged, ["bin/run", mode], limits, stdin, simulated_nbg=swapped)


def run_runner(logging_device: LoggingDevice, task: Task, size: int, name: str | None = None) -> Outcome:
    """`name` is that of its log, if not the mode's."""
    mode = name or task.command[1]
    outcome = logging_device.execute(mode, task)
    if len(outcome.stdout) != size:
        raise logging_device.failure(
            mode, task, outcome, f"expected {size:,} bytes of results, found {len(outcome.stdout):,}"
        )
    return outcome


def run_vectors(
    logging_device: LoggingDevice, graph: Graph, members: Mapping[str, Bytes], limits: Limits, inputs: bytes, log: str
) -> bytes:
    """Whole frames do not depend on each other, so where they are slow, several simulators share them."""
    size, result_size = graph.frame_bytes(graph.inputs), graph.frame_bytes(graph.outputs)
    frames, done = len(inputs) // size, itertools.count(1)
    is_shared = not logging_device.device.is_exclusive and work_of(graph) > SHARED_WORK
    parts = min(frames, MAX_PARTS, len(os.sched_getaffinity(0))) if is_shared else 1
    # A part of a very large graph has one frame, so that there is progress to show.
    parts = frames if is_shared and is_large(graph) else parts
    starts = [frames * part // parts for part in range(parts + 1)]

    def run(part: int) -> bytes:
        task = runner_task(members, "qualify", limits, inputs[starts[part] * size : starts[part + 1] * size])
        name = f"{log}-{part + 1}" if part else log
        results = run_runner(logging_device, task, (starts[part + 1] - starts[part]) * result_size, name).stdout
        progress.info("%s: %d of %d runs, of %d vectors in all", log, next(done), parts, frames)
        return results

    progress.info("%s: running %d vectors", log, frames)
    with ThreadPoolExecutor(min(MAX_PARTS, len(os.sched_getaffinity(0)))) as pool:
        return b"".join(pool.map(run, range(parts)))


def require_agreement(
    device: Device, graph: Graph, expected: Bytes, found: Bytes, names: Sequence[str] = ()
) -> Comparison:
    logger.info("comparing the results of %s with those expected", graph.name)
    return require_passed(device, graph, compare(graph, expected, found), names)


def require_passed(device: Device, graph: Graph, comparison: Comparison, names: Sequence[str] = ()) -> Comparison:
    if first := comparison.first:
        reference = "its vectors" if graph.is_contract else "its reference"
        vector = f"That frame is the vector {names[first.frame]!r}. " if names else ""
        raise WrongResultsError(
            f"{graph.name} on {device.description} disagrees with {reference}: {comparison.describe()}",
            f"{vector}The graph's tolerance is {graph.tolerance}; raise it (in its file, or with tolerance=N) "
            "only if the product can bear that error. `npuseal trace` finds the node at fault.",
        )
    return comparison


def qualify(
    logging_device: LoggingDevice, graph: Graph, members: Mapping[str, Bytes], names: Sequence[str], limits: Limits
) -> tuple[Outcome, Comparison]:
    """Run the vectors among `members`. The results that it returns have passed."""
    if not names:
        raise BlockedError(f"{graph.name} has no vectors to run", f"Add some to graphs/{graph.name}/vectors.")
    expected = members["vectors/expected.bin"]
    task = runner_task(members, "qualify", limits, bytes(members["vectors/inputs.bin"]))
    outcome = run_runner(logging_device, task, len(expected))
    return outcome, require_agreement(logging_device.device, graph, expected, outcome.stdout, names)


def _printed(task: Task, outcome: Outcome) -> bytes:
    """A runner's standard output is its results."""
    return (outcome.stdout if task.fetch else b"") + outcome.stderr
