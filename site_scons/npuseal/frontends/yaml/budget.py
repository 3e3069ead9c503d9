"""A template is a program, and need never end. It is rendered in a child process that has so much time and memory."""

import resource
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from npuseal.errors import InputError
from npuseal.forking import in_child

T = TypeVar("T")

CPU_SECONDS, MEMORY_MIB = 3, 256
WALL_SECONDS = 120  # for a child that waits, and uses no time
HINT = "Look for a loop or a macro that does not end. Keep large constants in .npy files."


def within_budget(work: Callable[[], T], source: str) -> T:
    """`work` may raise InputError."""

    def limited() -> Iterator[T]:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        for limit, most in ((resource.RLIMIT_AS, used + (MEMORY_MIB << 20)), (resource.RLIMIT_CPU, CPU_SECONDS)):
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
        signal.alarm(WALL_SECONDS)
        try:
            yield work()
        except MemoryError:
            raise InputError(f"{source}: it takes over the limit of {MEMORY_MIB} MiB to render", HINT) from None

    (result,) = in_child(
        limited, InputError(f"{source}: it takes over the limit of {CPU_SECONDS} seconds to render", HINT)
    )
    return result
