"""Tell the user that a long stage is alive, and what it is doing."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from npuseal.text import printable

T = TypeVar("T")
FIRST_SECONDS, LATER_SECONDS = 5, 15

progress = logging.getLogger("npuseal.progress")


def counted(items: Sequence[T], doing: str) -> Iterator[T]:
    """Yield the items, and say how far that is and how long the rest will take."""
    start = said = time.monotonic()
    progress.info("%s", doing)
    for done, item in enumerate(items):
        if (now := time.monotonic()) > said + 1 and done:
            said = now
            progress.info(
                "%s: %d of %d, about %.0f s more", doing, done, len(items), (now - start) * (len(items) / done - 1)
            )
        yield item


class _LatestStep(logging.Handler):
    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


@contextlib.contextmanager
def showing_progress(title: str) -> Iterator[None]:
    """Prints the latest line that was logged for `npuseal.progress`."""
    logger, latest = progress, _LatestStep()
    start, is_done = time.monotonic(), threading.Event()

    def show() -> None:
        wait = FIRST_SECONDS
        while not is_done.wait(wait):
            line = f"{title}: {time.monotonic() - start:.0f} s so far{'; ' * bool(latest.text)}{latest.text}"
            sys.stderr.write(f"        {printable(line)}\n")
            wait = LATER_SECONDS

    logger.setLevel(logging.INFO)
    logger.propagate = logger.parent is not None and logger.parent.isEnabledFor(logging.INFO)
    logger.addHandler(latest)
    threading.Thread(target=show, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        logger.removeHandler(latest)
