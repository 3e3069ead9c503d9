"""Set up a process that is npuseal's own. This module is light, as even a build with nothing to do imports it."""

import atexit
import ctypes
import gc
import logging
import os
import signal
import sys

from npuseal.text import printable

PR_SET_PDEATHSIG = 1


def tune_startup() -> None:
    """Call it before the heavy imports. Most commands last under a second, much of it Python starting and stopping."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin
    gc.set_threshold(500_000)  # imports make many objects and no garbage
    sys.setswitchinterval(0.0002)  # or a thread that only tends a process waits 5 ms at each system call
    atexit.register(gc.freeze)  # nor is there any point in collecting at the end


def unwind_when_ended() -> None:
    """By default these signals end Python on the spot, and leave its temporary files."""
    for each in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) == signal.SIG_DFL:
            signal.signal(each, lambda number, _: sys.exit(128 + number))


def end_with_parent(how: signal.Signals) -> None:
    """For a child process: have the kernel send it this signal once its parent is gone."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, how)


class _PrintableFormatter(logging.Formatter):
    """Names in a log line may come from a bundle, a package or a device."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def configure_logging(verbosity: int) -> None:
    """Log to standard error: nothing at 0, each step at 1, and every command line too from 2. The last call counts."""
    logger = logging.getLogger("npuseal")
    logger.handlers.clear()
    logger.setLevel((logging.NOTSET, logging.INFO, logging.DEBUG)[min(verbosity, 2)])
    # ONNX Runtime gives the root logger a handler, which would print each line again.
    logger.propagate = not verbosity
    if verbosity:
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableFormatter("%(name)s: %(message)s"))
        logger.addHandler(handler)
