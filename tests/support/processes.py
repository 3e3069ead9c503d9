"""The processes that this test started."""

import os
from pathlib import Path


def descendants(pid=None):
    lists = Path(f"/proc/{pid or os.getpid()}/task").glob("*/children")
    return [
        each for path in lists for child in map(int, path.read_text().split()) for each in (child, *descendants(child))
    ]


def runners():
    return [pid for pid in descendants() if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"/simulator/lib/ld")]
