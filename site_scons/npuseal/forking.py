"""Work that may crash, or never end, is done in a child process."""

import contextlib
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NoReturn, TypeVar

from npuseal.errors import NpusealError

T = TypeVar("T")


def in_child(work: Callable[[], Iterable[T]], if_it_dies: NpusealError) -> Iterator[T]:
    """Yield what `work` yields in a forked process, and raise the NpusealError that it raises."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as results:
        with os.fdopen(writing, "wb") as stream:
            if (child := os.fork()) == 0:
                _serve(work, stream)
        try:
            while (message := pickle.load(results)) is not None:  # noqa: S301 - from our own child
                if isinstance(message, NpusealError):
                    raise message
                yield message[0]
        except (EOFError, pickle.UnpicklingError):
            raise if_it_dies from None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(work: Callable[[], Iterable[object]], stream: BinaryIO) -> NoReturn:
    with contextlib.suppress(BaseException):
        try:
            for item in work():
                pickle.dump([item], stream)
                stream.flush()
            pickle.dump(None, stream)
        except NpusealError as error:
            pickle.dump(error, stream)
        stream.flush()
    os._exit(0)
