"""Processes for `-j`. SCons has only threads, and half of a stage's time is Python's."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from npuseal.errors import BlockedError
from npuseal.startup import end_with_parent

Work = Callable[[], str | None]


def start_workers(count: int) -> Callable[[Work], str | None]:
    """Call this before SCons starts its threads, as it forks. Returns what runs a piece of work to its end."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _follow, (os.getpid(),))
    pool.submit(int).result()

    def run(work: Work) -> str | None:
        try:
            return pool.submit(work).result()
        except BrokenExecutor:
            raise BlockedError("a worker was killed, as happens when memory runs out", "Try a lower -j.") from None

    return run


def _follow(parent: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # like SCons's threads: the running program gets it, and fails
    end_with_parent(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
