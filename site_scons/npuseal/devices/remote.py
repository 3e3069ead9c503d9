"""A live device. Each run is checked before and after, tried once, and recorded however it ends.

A record has format 1, and lacks the keys that the run ended before:
- id, started, finished, url, target, origin: which run, in UTC, and whether on a device or the simulator;
- profile, staged, stdin, stdout, files: hashes of what went in and out, but not of a stream's frames;
- command, limits, attempts, status, stderr: what was asked, and how it ended; status is null at the time limit;
- verdict, error: passed (status 0 on a healthy device), failed, refused, blocked, error or interrupted, and why;
- stage: connect, before, stage, run, fetch, after or done;
- before, after, problems, not_checked, temperature, left: what the device showed, and folders that may remain.
"""

import contextlib
import json
import logging
import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from npuseal import files
from npuseal.devices.device import Device, Task
from npuseal.devices.libraries import Libraries
from npuseal.devices.survey import survey
from npuseal.devices.transport import LostError, Transport, transport_for
from npuseal.devices.workspace import Workspace
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.project import home
from npuseal.sandbox import Channel, Outcome
from npuseal.schema import canonical, sha256
from npuseal.targets.profile import Problem, Survey, changes, preflight
from npuseal.targets.target import Origin, Target

logger = logging.getLogger(__name__)

Record = dict[str, Any]
MAX_RECORDED_BYTES = 16 << 10  # of the end of stderr


def connect(url: str, target: Target, records: Path) -> Device:
    """The device is not contacted until something is asked of it."""
    return RemoteDevice(transport_for(url), target, records)


def refuse_stand_in(url: str, target: Target, seen: Survey) -> None:
    if seen.virtual_signs and "simulator" not in target.origins:
        raise RefusedError(
            f"{url} is the virtual device ({seen.virtual_signs[0]}), and the target {target.name} does not accept "
            "the simulator",
            "Connect the real device.",
        )


class RemoteDevice:
    is_exclusive = True

    def __init__(self, transport: Transport, target: Target, records: Path) -> None:
        self.transport, self.url, self.target, self.records = transport, transport.url, target, records
        self._origin: Origin | None = None

    @property
    def origin(self) -> Origin:
        if self._origin is None:
            record = self._new_record()
            try:
                self._origin = survey(self.transport, self.target.device).origin
            except NpusealError:
                with self._recording(record):
                    raise
        return self._origin

    @property
    def description(self) -> str:
        return f"the vendor's simulator behind {self.url}" if self.origin == "simulator" else f"the device {self.url}"

    def execute(self, task: Task) -> Outcome:
        with self._run(task) as (workspace, record):
            record["status"] = status = workspace.run()
            record["stage"] = "fetch"
            stdout, stderr = workspace.output("stdout"), workspace.output("stderr")
            outcome = Outcome(status, stdout, stderr, workspace.products(), record)
            record.update(_account(outcome))
        return outcome

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Channel]:
        with self._run(task) as (workspace, record):
            try:
                with workspace.stream() as channel:
                    yield channel
            except LostError:
                raise
            except BaseException:
                record["status"] = workspace.end()
                raise
            record["status"] = status = workspace.end()
            record["stage"] = "fetch"
            record.update(_account(Outcome(status, b"", workspace.output("stderr"))), stdout=None)

    @contextlib.contextmanager
    def _run(self, task: Task) -> Iterator[tuple[Workspace, Record]]:
        workspace = Workspace(self.transport, task, self.target.device.environment)
        record = self._new_record() | {
            "command": list(task.command),
            "limits": task.limits.model_dump(),
            "staged": {name: sha256(content) for name, content in task.files.items()},
            "stdin": sha256(task.stdin),
        }
        with self._recording(record), self._turn(record):
            before = self._before(workspace, record)
            if before.sdk_dir:
                workspace = replace(workspace, environment={"VIVANTE_SDK_DIR": before.sdk_dir, **workspace.environment})
            record["stage"] = "stage"
            logger.info("staging %d files on %s", len(task.files), self.url)
            workspace.make()
            record["left"] = workspace.roots
            try:
                workspace.stage()
                record |= {"stage": "run", "attempts": 1}
                logger.info("running %s on %s", shlex.join(task.command), self.url)
                yield workspace, record
            except LostError:
                raise  # to connect again would be a recovery
            except BaseException:
                with contextlib.suppress(NpusealError):  # the first failure is the one to report
                    self._after(workspace, record, before)
                raise
            record["stage"] = "after"
            self._after(workspace, record, before)
            record["stage"] = "done"

    def _before(self, workspace: Workspace, record: Record) -> Survey:
        profile, task = self.target.device, workspace.task
        seen = survey(self.transport, profile, workspace.roots)
        record |= {"stage": "before", "origin": seen.origin, "before": seen.model_dump(mode="json")}
        self._origin = self._origin or seen.origin
        refuse_stand_in(self.url, self.target, seen)
        if profile.missing_baseline:
            name = self.target.name
            raise BlockedError(
                f"the target {name} runs nothing until these are pinned: {', '.join(profile.missing_baseline)}",
                f"Run `npuseal device probe {self.url} --target {name} --out {name}.toml`, review that file, "
                f"and move it to toolchains/targets/{name}.toml in your project.",
            )
        problems = list(preflight(profile, seen, task.files))
        suited = Libraries(self.transport, profile, seen).check(task, self.target.abi.vtables)
        problems += [Problem("libraries", message) for message in suited.problems]
        record["not_checked"] = list(suited.not_checked)
        if self._origin != seen.origin:
            problems.append(Problem("origin", f"was {self._origin}, is {seen.origin}"))
        hint = "Another run is using the device, or one was cut short. If none is running, remove that folder."
        problems += [Problem("work root", f"{path} exists", hint) for path in workspace.roots if path in seen.present]
        needed = sum(map(len, [task.stdin, *task.files.values()])) >> 10
        if seen.free_kib is not None and seen.free_kib < needed:
            problems.append(Problem("space", f"expected {needed:,} KiB free in /tmp, found {seen.free_kib:,}"))
        _refuse(f"{self.url} is not as the target {self.target.name} requires, so nothing was staged", problems, record)
        return seen

    def _after(self, workspace: Workspace, record: Record, before: Survey) -> None:
        # What a program that may still be running uses is left alone.
        if "status" in record or not record["attempts"]:
            workspace.remove()
        after = survey(self.transport, self.target.device, workspace.roots)
        record |= {"after": after.model_dump(mode="json"), "left": [p for p in workspace.roots if p in after.present]}
        if before.temperature or after.temperature:
            record["temperature"] = {"before": before.temperature, "after": after.temperature}
        problems = list(changes(self.target.device, before, after))
        _refuse(f"the health of {self.url} changed during the run, so its result is not used", problems, record)

    @contextlib.contextmanager
    def _turn(self, record: Record) -> Iterator[None]:
        """One run at a time from this host. One that was already waiting when another went wrong does not start."""
        lock = home() / "devices" / f"{sha256(self.url.encode())[:16]}.lock"
        note = lock.with_suffix(".stopped")

        def last_stopped() -> str:
            return note.read_text() if note.exists() else ""

        known = last_stopped()
        with files.locked(lock):
            if (stopped := last_stopped()) != known:
                raise RefusedError(f"the run {stopped} went wrong on {self.url} while this one waited, so it stops too")
            try:
                yield
            finally:
                if record["attempts"] and (record["stage"] != "done" or record["status"] is None):
                    files.write(note, record["id"].encode())

    def _new_record(self) -> Record:
        now = datetime.now(UTC)
        return {
            "format": 1,
            "id": f"{now:%Y%m%dT%H%M%S.%fZ}-{os.urandom(4).hex()}",
            "started": now.isoformat(),
            "url": self.url,
            "target": self.target.name,
            "profile": sha256(canonical(self.target.device)),
            "stage": "connect",
            "attempts": 0,
            "left": [],
        }

    @contextlib.contextmanager
    def _recording(self, record: Record) -> Iterator[None]:
        path = self.records / f"{record['id']}.json"
        try:
            yield
        except NpusealError as error:
            record |= {"verdict": error.verdict, "error": error.message}
            left = f"It may have left {' and '.join(record['left'])} on the device." if record["left"] else ""
            hint = "\n".join(filter(None, [error.hint, left, f"Nothing was tried again. The record is {path}"]))
            raise type(error)(error.message, hint) from None
        except BaseException as error:
            record |= {"verdict": "interrupted", "error": repr(error)}
            raise
        finally:
            record["finished"] = datetime.now(UTC).isoformat()
            files.write(path, json.dumps(record, indent=2).encode(), 0o444)


def _account(outcome: Outcome) -> Record:
    return {
        "verdict": "passed" if outcome.status == 0 else "failed",
        **({} if outcome.status == 0 else {"error": outcome.ending}),
        "stdout": sha256(outcome.stdout),
        "stderr": outcome.stderr[-MAX_RECORDED_BYTES:].decode(errors="replace"),
        "files": {path: sha256(content) for path, content in outcome.files.items()},
    }


def _refuse(title: str, problems: Iterable[Problem], record: Record) -> None:
    if found := list(problems):
        record["problems"] = [{"check": problem.check, "message": problem.message} for problem in found]
        lines = [f"{problem.check}: {problem.message}" for problem in found[:20]]
        hints = dict.fromkeys(problem.hint for problem in found if problem.hint)
        raise RefusedError("\n  ".join([f"{title}:", *lines]), "\n".join(hints))
