"""The small interface that every device has: stage files, run one program, fetch what it wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from npuseal.sandbox import Limits, Outcome
from npuseal.schema import Bytes
from npuseal.target import Origin

COMPILE_ROOT = "/tmp/npuseal-compile"  # noqa: S108 - fixed in native/src/compile.cc


@dataclass(frozen=True)
class Task:
    files: Mapping[str, Bytes]  # staged read-only, by their names in a bundle
    command: Sequence[str]  # one of those files, then its arguments
    limits: Limits
    stdin: bytes = b""
    fetch: bool = False  # bring back what it wrote under COMPILE_ROOT


class Device(Protocol):
    origin: Origin  # of an NBG compiled on it
    description: str

    def execute(self, task: Task) -> Outcome: ...
