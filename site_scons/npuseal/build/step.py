"""One stage of one build: whether its files are current, and running it so that they can never be stale.

Each step leaves a stamp: a hash of all that it read, and of each file that it wrote. SCons's own records would not do,
as it believes a file that was changed after it was built, and writes them only when it ends.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from npuseal import files
from npuseal.build.build import Build
from npuseal.build.sources import Lister, own_code
from npuseal.build.stages import Stage, written
from npuseal.errors import InputError
from npuseal.project import files_under

FileState = tuple[int, ...] | None  # it differs after any write, even one that is undone


@dataclass(frozen=True)
class Inputs:
    signature: str
    states: dict[Path, FileState]


@dataclass(frozen=True)
class Step:
    build: Build
    stage: Stage

    @cached_property
    def stamp(self) -> Path:
        return self.build.folder / "stamps" / f"{self.stage.work.__name__}.json"

    @cached_property
    def writes(self) -> list[Path]:
        return [self.build.path(name) for name in self.stage.writes]

    def paths(self, names: tuple[str, ...]) -> list[Path]:
        return [self.build.path(name) for name in written(self.build, names)]

    def sources(self, under: Lister) -> list[Path]:
        return [path for each in self.stage.depends for path in each(self.build, under).files.values()]

    def inputs(self) -> Inputs:
        """As they are now. The signature holds no path, so checkouts can share a cache."""
        depends = [each(self.build, files_under) for each in self.stage.depends]
        named = {name: self.build.path(name) for name in written(self.build, self.stage.reads)}
        named |= {name: path for each in depends for name, path in each.files.items()}
        states = {path: _state(path) for path in named.values()}
        digests = {name: _digest(path, states[path]) for name, path in named.items()}
        parts = own_code(), self.stage.work.__name__, self.build.graph_name, [e.settings for e in depends], digests
        return Inputs(hashlib.sha256(ascii(parts).encode()).hexdigest(), states)

    def is_current(self, inputs: Inputs) -> bool:
        with contextlib.suppress(OSError):
            return self.stamp.read_bytes() == self._stamp_for(inputs)
        return False

    def run(self, inputs: Inputs) -> str | None:
        """Returns what to tell the user. What was hashed must be what was read, or there is no stamp."""
        summary = self.stage.work(replace(self.build))  # a copy, so that no stage keeps what it has read
        now = self.inputs().states
        if changed := [path for path in now | inputs.states if now.get(path) != inputs.states.get(path)]:
            raise InputError(f"{self.build.project.show(changed[0])} changed while it was in use", "Build again.")
        files.write(self.stamp, self._stamp_for(inputs))
        return summary

    def _stamp_for(self, inputs: Inputs) -> bytes:
        return json.dumps([inputs.signature, *(_digest(path, _state(path)) for path in self.writes)]).encode()


_digests: dict[tuple[Path, FileState], str] = {}


def _state(path: Path) -> FileState:
    try:
        status = os.stat(path)  # noqa: PTH116 - a build with nothing to do calls this hundreds of times
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path, state: FileState) -> str | None:
    """None for what is no file: the stage will say so."""
    if (path, state) not in _digests:
        if not (path.is_file() and os.access(path, os.R_OK)):
            return None
        with path.open("rb") as stream:
            _digests[path, state] = hashlib.file_digest(stream, "sha256").hexdigest()
    return _digests[path, state]
