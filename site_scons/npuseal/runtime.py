"""Call a sealed bundle like a function on NumPy arrays.

Example:
    with runtime.open("dist/erf_mask-sim.tar", mode="hybrid") as erf:
        y = erf(x)

"""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np

from npuseal.backend.chip.reference import reference_of
from npuseal.bundle.verify import Verified
from npuseal.devices.device import place_of
from npuseal.errors import BlockedError, InputError, NpusealError, RefusedError, unknown
from npuseal.execution import vendor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.exchange import exchange
from npuseal.execution.modes import Runnable
from npuseal.execution.settings import SANDBOXES, VIRTUAL, Settings
from npuseal.graph.model import Array, Arrays
from npuseal.graph.state import State
from npuseal.graph.timeouts import timeouts
from npuseal.project import Project
from npuseal.sandbox import Channel

Mode = Literal["strict", "hybrid", "cpu"]
LIFETIME_SECONDS = 1 << 30  # the limit on each frame ends a hang; one on the whole run would end a long stream


@dataclass(frozen=True)
class Counters:
    """What a session has done so far.

    Attributes:
        npu_frames: The frames that the NPU computed.
        cpu_frames: The frames that the CPU computed.
        npu_starts: How often a runner was started: 0 or 1.
        failure: Why the NPU is no longer used, or None.
        ran_on: What "NPU" means here, once it has answered: `simulator` or `device`.

    """

    npu_frames: int = 0
    cpu_frames: int = 0
    npu_starts: int = 0
    failure: str | None = None
    ran_on: Literal["simulator", "device"] | None = None


class Session:
    """One bundle, and at most one runner in its whole life. `runtime.open` makes one.

    It is a context manager, which closes it. Threads that share it take turns.

    It carries the graph's state from frame to frame, so a frame holds only the other inputs and outputs.

    Args:
        verified: The bundle, from `Project.verified`.
        mode: `strict` uses the NPU alone, `cpu` the chip's reference alone, and `hybrid` the NPU until it first fails
            and the reference after that.
        context: Where the runner is started.
        timeout: The seconds that one frame may take. By default it follows the graph's size.
        carries_state: If False, a frame holds the state too, and the caller carries it.

    Attributes:
        graph: The bundle's graph.
        mode: The mode that it was given.
        counters: What it has done so far.

    Raises:
        InputError: The mode is unknown, or needs a CPU path that a graph without nodes lacks.
        RefusedError: The mode is `strict`, and the runner does not answer a sealed vector rightly.
        BlockedError: The mode is `strict`, and the runner cannot be started or tried here.

    """

    def __init__(
        self,
        verified: Verified,
        mode: Mode,
        context: ExecutionContext,
        timeout: float | None = None,
        *,
        carries_state: bool = True,
    ) -> None:
        if mode not in get_args(Mode):
            raise unknown("mode", mode, get_args(Mode))
        self.graph, self.mode, self.counters = verified.bundle.graph, mode, Counters()
        if self.graph.is_contract and mode != "strict":
            raise InputError(f"{verified.bundle.source}: a bare contract has no CPU path", 'Use mode="strict".')
        self._reference = reference_of(self.graph, verified.bundle.arithmetic)
        self._state = State(self.graph if carries_state else self.graph.replace(state=()))
        self._view = self._state.view
        self._timeout = timeout or timeouts(self.graph).frame_seconds
        self._runner, self._turn = contextlib.ExitStack(), threading.Lock()
        self._channel: Channel | None = None
        self._is_closed = False
        if mode != "cpu":
            with self._latching():
                self._start(verified, context)

    def __call__(self, *ordered: Array, **named: Array) -> Array | tuple[Array, ...]:
        """Compute one frame, from inputs given in the graph's order or by name.

        Args:
            *ordered: Codes, in exactly the graph's types and shapes.
            **named: The remaining inputs.

        Returns:
            The output's codes, or a tuple if there are several outputs.

        Raises:
            InputError: An input is missing, or has another name, type or shape than the graph's; or the session is
                closed.
            RefusedError: The mode is `strict`, and the runner has failed, now or earlier.

        """
        inputs = dict(zip(self._view.inputs, ordered, strict=False))
        if len(inputs | named) != len(ordered) + len(named):
            raise InputError(f"{self.graph.name}: expected each of {list(self._view.inputs)} once")
        outputs = tuple(self.run(inputs | named).values())
        return outputs if len(outputs) > 1 else outputs[0]

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Compute one frame, from a dictionary of inputs.

        Args:
            inputs: The codes of every input by its name, in exactly the graph's types and shapes.

        Returns:
            The codes of every output, by its name.

        Raises:
            InputError: An input is missing, or has another name, type or shape than the graph's; or the session is
                closed.
            RefusedError: The mode is `strict`, and the runner has failed, now or earlier.

        """
        self._check(inputs)
        with self._turn:
            return self._state.step(self._compute, inputs)

    def run_batch(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Compute many frames, in order. On the CPU, and with no state, that is faster than one at a time.

        Args:
            inputs: As for `run`, but each array has a leading axis of frames.

        Returns:
            The codes of every output, by its name, with the same axis.

        Raises:
            InputError: As for `run`; or there are no frames, or more of one input than of another.
            RefusedError: The mode is `strict`, and the runner has failed, now or earlier.

        """
        counts = {len(each) if np.ndim(each) else 0 for each in inputs.values()}
        if len(counts) != 1 or not (count := counts.pop()):
            raise InputError(f"{self.graph.name}: expected equally many frames of each input, and at least one")
        frames = [{name: each[index] for name, each in inputs.items()} for index in range(count)]
        self._check(frames[0])
        with self._turn:
            if self.mode != "cpu" or self._is_closed or self.graph.state:
                results = [self._state.step(self._compute, frame) for frame in frames]
                return {name: np.stack([each[name] for each in results]) for name in self._view.outputs}
            self.counters = replace(self.counters, cpu_frames=self.counters.cpu_frames + count)
            return self._reference.batch({name: np.asarray(each) for name, each in inputs.items()})

    def reset(self) -> None:
        """Set the graph's state to real zero, as it was at the start. A runner that has failed stays unused."""
        with self._turn:
            self._state.reset()

    def close(self) -> None:
        """End the runner. Closing a session again does nothing.

        Raises:
            RefusedError: A live device fails the checks that follow a run.
            BlockedError: A live device can no longer be reached.

        """
        with self._turn:
            self._is_closed, self._channel = True, None
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compute(self, inputs: Arrays) -> Arrays:
        """One whole frame. The state is kept here and not in the runner, so that the CPU can go on from it."""
        graph = self.graph
        if self._is_closed:
            raise InputError(f"{graph.name}: this session is closed")
        if self._channel:
            with self._latching():
                request = b"".join(inputs[name].tobytes() for name in graph.inputs)
                reply = exchange(self._channel, request, graph.frame_bytes(graph.outputs), self._timeout)
                self.counters = replace(self.counters, npu_frames=self.counters.npu_frames + 1)
                return {name: frames[0].copy() for name, frames in graph.unpack(graph.outputs, reply).items()}
        if self.mode == "strict":
            raise RefusedError(f"{graph.name}: the NPU is not tried again: {self.counters.failure}")
        self.counters = replace(self.counters, cpu_frames=self.counters.cpu_frames + 1)
        return self._reference(inputs)

    def _check(self, inputs: dict[str, Array]) -> None:
        if set(inputs) != set(self._view.inputs):
            raise InputError(f"{self.graph.name}: expected the inputs {list(self._view.inputs)}, found {list(inputs)}")
        for tensor in self.graph.select(self._view.inputs):
            array = inputs[tensor.name]
            if not isinstance(array, np.ndarray) or array.dtype != tensor.dtype or array.shape != tensor.shape:
                found = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__
                hint = f"No type is changed silently; graph.by_name[{tensor.name!r}].quantise turns reals into codes."
                raise InputError(f"{self.graph.name}: {tensor.name}: expected {tensor.describe()}; found {found}", hint)

    def _start(self, verified: Verified, context: ExecutionContext) -> None:
        """The runner must answer one sealed vector rightly before it is given a frame of the caller's."""
        bundle, graph = verified.bundle, self.graph
        context.require_runnable(verified.target, has_sdk=not bundle.manifest.needs_tim_vx)
        if not bundle.manifest.qualification.vectors:
            raise BlockedError(f"{graph.name} has no vectors to try its runner on")
        device, runnable = context.device(verified.target), Runnable.of(bundle)
        runnable.require_loadable(verified.target, context.settings)
        limits = context.limits(graph, 1).model_copy(update={"cpu_seconds": LIFETIME_SECONDS})
        self.counters = replace(self.counters, npu_starts=1)
        whole_frames = "qualify" if graph.state else "stream"
        task = vendor.runner_task(runnable.members, whole_frames, limits)
        self._channel = self._runner.enter_context(device.start(task))
        request = bytes(bundle.member("vectors/inputs.bin")[-graph.frame_bytes(graph.inputs) :])
        expected = bundle.member("vectors/expected.bin")[-graph.frame_bytes(graph.outputs) :]
        reply = exchange(self._channel, request, len(expected), 2 * timeouts(graph).frame_seconds)
        vendor.require_agreement(device, runnable.graph, expected, reply)
        self.counters = replace(self.counters, ran_on=place_of(device))

    @contextlib.contextmanager
    def _latching(self) -> Iterator[None]:
        """After anything goes wrong, Ctrl-C too, the stream may be out of step, so the runner is never used again."""
        try:
            yield
        except BaseException as error:
            reason = error.message if isinstance(error, NpusealError) else repr(error)
            self._channel, self.counters = None, replace(self.counters, failure=reason)
            with contextlib.suppress(NpusealError, OSError):  # a live device has recorded it
                self._runner.close()
            if self.mode == "strict" or not isinstance(error, Exception):
                raise


def open(  # noqa: A001 - as in gzip.open
    bundle: str | os.PathLike[str],
    mode: Mode = "cpu",
    device: str = VIRTUAL,
    *,
    sandbox: str = SANDBOXES[0],
    timeout: float | None = None,
    project: Project | None = None,
) -> Session:
    """Verify a bundle and start a session on it. The bundle needs no approval.

    Args:
        bundle: The bundle's file.
        mode: `strict` uses the NPU alone, `cpu` the chip's reference alone, and `hybrid` the NPU until it first fails
            and the reference after that.
        device: `virtual`, `adb://SERIAL` or `ssh://HOST`.
        sandbox: What isolates the virtual device: `bwrap` or `docker`.
        timeout: The seconds that one frame may take. By default it follows the graph's size.
        project: Whose target and policies the bundle is checked under. By default, `Project.here()`.

    Returns:
        The session, which the caller closes.

    Raises:
        InputError: The file is no bundle, or an argument is not valid.
        RefusedError: The bundle fails a check, or the mode is `strict` and its runner fails.
        BlockedError: The mode is `strict`, and the runner cannot be started or tried here.

    """
    project = project or Project.here()
    context = ExecutionContext(Settings(device=device, sandbox=sandbox), project.device_records)
    return Session(project.verified(Path(bundle)), mode, context, timeout)
