"""A template is a program, and need never end. It is rendered in a child process that has so much time and memory."""

import os
import pickle
import resource
import signal
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeVar

from npuseal.errors import InputError

T = TypeVar("T")

CPU_SECONDS, MEMORY_MIB = 3, 256
WALL_SECONDS = 120  # for a child that waits, and uses no time
HINT = "Look for a loop or a macro that does not end. Keep large constants in .npy files."


def within_budget(work: Callable[[], T], source: str) -> T:
    """`work` may raise InputError."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as results:
        with os.fdopen(writing, "wb") as stream:
            if (child := os.fork()) == 0:
                _child(work, stream, source)
        try:
            result: T | InputError = pickle.load(results)  # noqa: S301 - from our own child
        except (EOFError, pickle.UnpicklingError):
            result = InputError(f"{source}: it takes over the limit of {CPU_SECONDS} seconds to render", HINT)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if isinstance(result, InputError):
        raise result
    return result


def _child(work: Callable[[], object], stream: BinaryIO, source: str) -> NoReturn:
    try:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        for limit, most in ((resource.RLIMIT_AS, used + (MEMORY_MIB << 20)), (resource.RLIMIT_CPU, CPU_SECONDS)):
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
        signal.alarm(WALL_SECONDS)
        try:
            result = work()
        except InputError as error:
            result = error
        except MemoryError:
            result = InputError(f"{source}: it takes over the limit of {MEMORY_MIB} MiB to render", HINT)
        pickle.dump(result, stream)
        stream.flush()
    finally:
        os._exit(0)
