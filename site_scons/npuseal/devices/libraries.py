"""Hold a live device's TIM-VX and driver against a program and its NBG, as `publish` does an image's."""

import contextlib
import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from npuseal import nbg
from npuseal.bundle.libraries import TIM_VX
from npuseal.devices.device import Task
from npuseal.devices.survey import LIBRARY_FOLDERS
from npuseal.devices.transport import Transport
from npuseal.errors import InputError, RefusedError
from npuseal.policy.driver import Compatibility, check_compatibility
from npuseal.policy.elf import Elf, parse_elf
from npuseal.schema import Bytes, sha256
from npuseal.targets.profile import Profile, Survey
from npuseal.targets.runtimes import DRIVER_LIBRARIES

logger = logging.getLogger(__name__)


_fetched: dict[str, Elf | None] = {}  # by SHA-256, since a build makes many runs


@dataclass(frozen=True)
class Libraries:
    transport: Transport
    profile: Profile
    seen: Survey

    def check(self, task: Task, vtables: Mapping[str, int]) -> Compatibility:
        """A staged TIM-VX is not checked again: the program was built against it."""
        program, version = _elf(task.files.get(task.command[0], b"")), None
        with contextlib.suppress(InputError, RefusedError):  # a compile has no NBG
            version = nbg.parse(task.files.get("graph.nb", b""), "graph.nb").version
        uses_tim_vx = program is not None and TIM_VX in program.needed and f"lib/{TIM_VX}" not in task.files
        staged = [_elf(task.files[f"lib/{name}"]) for name in DRIVER_LIBRARIES if f"lib/{name}" in task.files]
        return check_compatibility(
            self.find(TIM_VX) if uses_tim_vx else None,
            (staged[0] if staged else self.find(*DRIVER_LIBRARIES)) if version else None,
            vtables if uses_tim_vx else None,
            version,
        )

    def find(self, *names: str) -> Elf | None:
        """The library that the loader would take. Where the system's folders disagree, that is not known."""
        for folders in (*([each] for each in self.profile.library_path), LIBRARY_FOLDERS):
            paths = (f"{folder}/{name}" for folder in folders for name in names)
            if found := {self.seen.libraries[path]: path for path in paths if path in self.seen.libraries}:
                return self._fetch(*found.popitem()) if len(found) == 1 else None
        return None

    def _fetch(self, digest: str, path: str) -> Elf | None:
        if digest not in _fetched:
            logger.info("reading %s from %s", path, self.transport.url)
            content = self.transport.run(f"cat {shlex.quote(path)}")
            if sha256(content) != digest:
                message = f"{path} changed, or was corrupted in transfer: expected {digest}, found {sha256(content)}"
                raise RefusedError(f"{self.transport.url}: {message}", "Check the cable and the device's storage.")
            _fetched[digest] = _elf(content)
        return _fetched[digest]


def _elf(data: Bytes) -> Elf | None:
    try:
        return parse_elf(data, "a library")
    except (InputError, RefusedError):
        return None
