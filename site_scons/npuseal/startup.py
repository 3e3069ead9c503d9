"""Most commands last under a second, and much of that is Python starting and stopping."""

import atexit
import gc
import os


def tune_startup() -> None:
    """Only for a process that is npuseal's own, and before its heavy imports."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # nor is there any point in collecting at the end
