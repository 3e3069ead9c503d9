"""The virtual device on a Dask cluster. A worker runs a task in its own sandbox, and everything is checked here."""

import contextlib
import functools
import random
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from npuseal import files
from npuseal.backend.native.toolchain import Compiler
from npuseal.devices.device import Task
from npuseal.devices.simulator import SimulatorFiles
from npuseal.devices.virtual import VirtualDevice
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.project import fingerprint, package_files
from npuseal.sandbox import Bubblewrap, Channel, Outcome
from npuseal.schema import sha256
from npuseal.targets.target import Origin, Target
from npuseal.tools import BUILD_TOOLS, Tool

CONNECT_SECONDS, POLL_SECONDS = 15, 1
SPARE_SECONDS = 120  # beyond a job's own limit, for a worker to prepare its sandbox

Client = Any  # Dask has no types
Result = tuple[Outcome, dict[str, str], dict[str, bytes]]  # without its bytes; their digests by name; the bytes


class ClusterDevice:
    origin: Origin = "simulator"
    description = VirtualDevice.description
    is_exclusive = False

    def __init__(self, address: str, local: VirtualDevice) -> None:
        require_authenticated(address)
        self.address, self.local = address, local

    def start(self, task: Task) -> AbstractContextManager[Channel]:
        """A conversation with a runner stays on this machine."""
        return self.local.start(task)

    def execute(self, task: Task) -> Outcome:
        blobs = {name: bytes(content) for name, content in {**task.files, "": task.stdin}.items()}
        digests = {name: sha256(content) for name, content in blobs.items()}
        with self._client() as client:
            worker, waiting = _choose(client, task, digests)
            require_authenticated(worker)
            call = functools.partial(_call, client, worker, (waiting + 1) * (task.limits.wall_seconds + SPARE_SECONDS))
            missing = call(_lacking, identity(), sorted(set(digests.values())))
            if unsent := [content for name, content in blobs.items() if digests[name] in missing]:
                client.run(_store, unsent, workers=[worker], callback_timeout=SPARE_SECONDS)
            result = call(_run, self.local.target, replace(task, files={}, stdin=b""), digests)
        return checked(result, worker)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Client]:
        if find_spec("distributed") is None:
            raise BlockedError("cluster= needs Dask", "Install the extra: pip install 'npuseal[cluster]'")
        import distributed

        try:
            with distributed.Client(self.address, timeout=CONNECT_SECONDS, set_as_default=False) as client:
                yield client
        except NpusealError:
            raise
        except Exception as error:  # noqa: BLE001 - its errors, and a worker's, share no base class
            hint = "Is the scheduler running, with workers that have npuseal installed? Nothing was tried again."
            raise BlockedError(f"cluster={self.address}: {str(error)[:300] or type(error).__name__}", hint) from None


def require_authenticated(address: str) -> None:
    """Whoever can reach a Dask scheduler runs code on its clients and workers. TLS checks both sides' certificates."""
    scheme, _, rest = address.rpartition("://")
    is_loopback = re.fullmatch(r"(localhost|127(\.\d{1,3}){3}|\[::1])(:\d+)?", rest, re.IGNORECASE)
    if scheme.lower() != "tls" and not (scheme.lower() in {"tcp", ""} and is_loopback):
        hint = "Give Dask your certificates, and use tls://. docs/building.md shows how."
        raise RefusedError(f"cluster=: expected tls:// or a loopback address, found {address}", hint)


def checked(result: Result, worker: str) -> Outcome:
    outcome, digests, blobs = result
    if wrong := [name for name, digest in digests.items() if sha256(blobs.get(digest, b"")) != digest]:
        raise RefusedError(f"the worker {worker} returned a {wrong[0]} that does not have the hash that it gave")
    found = {name: blobs.get(digest, b"") for name, digest in digests.items()}
    stdout, stderr = found.pop("stdout"), found.pop("stderr")
    return Outcome(outcome.status, stdout, stderr, found, {**outcome.record, "worker": worker})


@functools.cache
def identity() -> str:
    """A worker must have the same code and the same pinned tools."""
    return sha256(" ".join([fingerprint(package_files()), *(tool.pin for tool in BUILD_TOOLS)]).encode())


def _choose(client: Client, task: Task, digests: Mapping[str, str]) -> tuple[str, int]:
    """A worker, and how many jobs it has. A program's two compiles go to neighbours, and the rest to the idlest."""
    if not (threads := client.nthreads(callback_timeout=CONNECT_SECONDS)):
        raise BlockedError("the cluster has no worker", "Start one, with `dask worker ADDRESS`.")
    workers, busy = sorted(threads), client.sync(client.scheduler.processing, callback_timeout=CONNECT_SECONDS)
    worker = min(random.sample(workers, len(workers)), key=lambda each: len(busy.get(each, ())) / threads[each])
    if task.command[-1] in {"--a1", "--a2"}:
        worker = workers[(int(digests[task.command[0]], 16) + int(task.command[-1][-1])) % len(workers)]
    return str(worker), len(busy.get(worker, ()))


def _call(client: Client, worker: str, seconds: float, function: object, *arguments: object) -> Any:  # noqa: ANN401
    """Bound to one worker, Dask can start it nowhere else. It would wait for that worker without end, so we look."""
    future = client.submit(function, *arguments, workers=[worker], allow_other_workers=False, retries=0, pure=False)
    deadline, hint = time.monotonic() + seconds, "The job was not tried again. Build again."
    while time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError):
            return future.result(POLL_SECONDS)
        if worker not in client.nthreads(callback_timeout=CONNECT_SECONDS):
            raise BlockedError(f"the worker {worker} was lost", hint)
    raise BlockedError(f"the worker {worker} gave no answer in {seconds:,.0f} s", hint)


# The rest runs on a worker.


def _folder(worker: Any = None) -> Path:  # noqa: ANN401
    import distributed

    return Path((worker or distributed.get_worker()).local_directory, "npuseal")


def _lacking(expected: str, digests: list[str]) -> list[str]:
    if identity() != expected:
        raise BlockedError("a worker has another npuseal, or other pinned tools", "Install this very version on each.")
    return [digest for digest in digests if not (_folder() / digest).exists()]


def _store(blobs: list[bytes], dask_worker: object) -> None:
    for content in blobs:
        files.write(_folder(dask_worker) / sha256(content), content)


def _run(target: Target, task: Task, digests: Mapping[str, str]) -> Result:
    staged = {name: files.read(_folder() / digest) for name, digest in digests.items()}
    if {name: sha256(content) for name, content in staged.items()} != digests:
        raise RefusedError(f"a worker's copy of an input was altered, in {_folder()}", "Start that worker again.")
    stdin, tools = staged.pop(""), SimulatorFiles(Compiler(Tool.GCC_AARCH64), Compiler(Tool.GCC_X86_64))
    outcome = VirtualDevice(target, tools, Bubblewrap(tools.sandbox_init)).execute(
        replace(task, files=staged, stdin=stdin)
    )
    made = {**outcome.files, "stdout": outcome.stdout, "stderr": outcome.stderr}
    named = {name: sha256(content) for name, content in made.items()}
    return Outcome(outcome.status, b"", b"", record=outcome.record), named, {named[name]: made[name] for name in made}
