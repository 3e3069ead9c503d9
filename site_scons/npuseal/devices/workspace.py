"""One run's folder on a live device: files go in and out by hash, and one program runs there."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from npuseal.devices.device import COMPILE_ROOT, Task
from npuseal.devices.transport import SilenceError, Transport
from npuseal.errors import InputError, RefusedError
from npuseal.sandbox import Channel
from npuseal.schema import Bytes, sha256

# One name for every run: making it takes the device, and what an interrupted run left stops the next.
WORK_ROOT = "/tmp/npuseal-work"  # noqa: S108
STAGE = f"{WORK_ROOT}/stage"
GRACE_SECONDS = 5
STAGED_NAME = re.compile(r"(\w[\w.+-]*/)*\w[\w.+-]*")
# Copies $size bytes of input to $file. Some BusyBoxes lack `head -c`, and their dd counts a short read as a block.
RECEIVE = """if head -c 1 /dev/null 2>/dev/null; then head -c $size >"$file"; else
    : >"$file"; had=-1
    while has=$(($(wc -c <"$file"))) && [ $has -gt $had ] && [ $has -lt $size ]; do
        had=$has; left=$((size - has)); block=$((left < 4096 ? left : 4096))
        dd bs=$block count=$((left / block)) >>"$file" 2>/dev/null
    done
fi"""


@dataclass(frozen=True)
class Workspace:
    transport: Transport
    task: Task
    environment: Mapping[str, str]

    def __post_init__(self) -> None:
        for name in self.task.files:
            if not STAGED_NAME.fullmatch(name):
                raise InputError(f"expected a plain relative name for a staged file, found {name!r}")

    @property
    def roots(self) -> list[str]:
        """Everything that the run makes is under these."""
        return [COMPILE_ROOT, WORK_ROOT] if self.task.fetch else [WORK_ROOT]

    def make(self) -> None:
        self.transport.run(f"mkdir -m 700 {WORK_ROOT}")

    def remove(self) -> None:
        self.transport.run(shlex.join(["rm", "-rf", *self.roots]))

    def stage(self) -> None:
        for name, content in self.task.files.items():
            self._put(f"{STAGE}/{name}", content)
        if self.task.stdin:
            self._put(f"{WORK_ROOT}/stdin", self.task.stdin)

    def run(self) -> int | None:
        """The program's status, or None if the wall-time limit ended it."""
        stdin = f"{WORK_ROOT}/stdin" if self.task.stdin else "/dev/null"
        # Nothing is ever sent, so `read` returns when the connection ends, and the program does not outlive that.
        tether = "{ read -r _ <&3; kill -9 $program; } >/dev/null 2>&1 &"
        try:
            self.transport.run(self._script(f"<{stdin} >stdout", tether), timeout=self.task.limits.wall_seconds)
        except SilenceError:
            self.end()
            return None
        return self.end()

    @contextlib.contextmanager
    def stream(self) -> Iterator[Channel]:
        # adbd gives a raw terminal, whose closing is a read error. Through a pipe it is the end of the input.
        script = self._script("<requests", "dd bs=65536 <&3 >requests 2>/dev/null &")
        with self.transport.stream(f"mkfifo {WORK_ROOT}/requests || exit; {script}") as link:
            yield Channel(link.fileno(), link.fileno())

    def end(self) -> int:
        """Its status. A program whose input has closed gets a moment to release its graph, and is then killed."""
        wait = f"n=0; while [ ! -s status ] && [ $((n += 1)) -le {GRACE_SECONDS * 10} ]; do nap; done"
        script = f"""cd {WORK_ROOT} || exit
            nap() {{ sleep 0.1 2>/dev/null || {{ sleep 1; n=$((n + 9)); }}; }}
            {wait}
            [ -s status ] || kill -9 "$(cat pid)" 2>/dev/null
            {wait}
            cat status 2>/dev/null || true"""
        status = self.transport.run(script).strip()
        if not status.isdigit():
            message = f"{self.transport.url}: the program was not seen to end, even after SIGKILL"
            raise RefusedError(message, "It may be stuck in the driver, or /tmp may be full.")
        return int(status)

    def output(self, name: str) -> bytes:
        return self._get(f"{WORK_ROOT}/{name}")

    def products(self) -> dict[str, bytes]:
        if not self.task.fetch:
            return {}
        listing = self.transport.run(f"[ ! -d {COMPILE_ROOT} ] || find {COMPILE_ROOT} -type f -print0")
        paths = sorted(listing.decode(errors="replace").split("\0")[:-1])
        if len(paths) > (limit := self.task.limits.files):
            raise RefusedError(f"{self.transport.url}: the program wrote {len(paths)} files; limit.files is {limit}")
        return {path: self._get(path) for path in paths}

    def _script(self, redirections: str, companion: str) -> str:
        """The shell outlives the connection, so that the status is written whatever happens."""
        limits, environment = self.task.limits, {"TMPDIR": ".", **self.environment, **self.task.environment}
        if any(name.startswith("lib/") for name in self.task.files):
            folders = (f"{STAGE}/lib", environment.get("LD_LIBRARY_PATH"))
            environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        program, *arguments = self.task.command
        command = shlex.join(["env", "-i", *map("=".join, environment.items()), f"{STAGE}/{program}", *arguments])
        caps = {"c": 0, "t": limits.cpu_seconds, "f": limits.file_mib << 11, "n": limits.descriptors}
        ulimits = " && ".join(f"ulimit -S -{flag} {value}" for flag, value in caps.items())
        return f"""trap '' HUP; cd {WORK_ROOT} && : >stdout || exit; exec 3<&0
            ({ulimits} && exec {command}) {redirections} 2>stderr 3<&- &
            program=$!; echo $program >pid
            {companion}
            wait $program 2>/dev/null; echo $? >status; kill $! 2>/dev/null; true"""

    def _put(self, path: str, content: Bytes) -> None:
        file, folder = shlex.quote(path), shlex.quote(str(PurePosixPath(path).parent))
        script = f"""file={file} size={len(content)}
            mkdir -p {folder} && {RECEIVE} && chmod 500 {file} && sha256sum <{file}"""
        self._compare(path, sha256(content), self.transport.run(script, content)[:64].decode(errors="replace"))

    def _get(self, path: str) -> bytes:
        file = shlex.quote(path)
        digest, _, content = self.transport.run(f"sha256sum <{file} && cat {file}").partition(b"\n")
        self._compare(path, digest[:64].decode(errors="replace"), sha256(content))
        return content

    def _compare(self, path: str, sent: str, arrived: str) -> None:
        if sent != arrived:
            message = f"{self.transport.url}: {path} was corrupted in transfer: expected {sent}, found {arrived}"
            raise RefusedError(message, "Check the cable and the device's storage.")
