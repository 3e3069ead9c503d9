"""A shell on a live device. ADB and SSH each give one byte stream to a command, and the rest is built on that."""

import contextlib
import logging
import os
import re
import select
import shlex
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import cast

from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.schema import Bytes

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60  # of silence, from anything but the program
MAX_REPLY_BYTES = 2 << 30
MAX_GREETING_BYTES = 64 << 10
SSH_URL = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>[\w.-]+)|\[(?P<address>[\w:.%]+)\])(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)
ADB_URL = re.compile(r"adb://(?P<serial>[!-~]{1,255})")


class LostError(BlockedError):
    """The device cannot be reached, and nothing more is asked of it."""


class SilenceError(LostError):
    """The connection is open, but nothing came in time."""


class Transport(ABC):
    url: str
    advice: str
    serial: str | None = None  # if the transport itself names one

    @abstractmethod
    def _open(self, command: str) -> AbstractContextManager[socket.socket]:
        """The command's standard input and output. Old ADB can neither half-close them nor report a status."""

    @contextlib.contextmanager
    def stream(self, script: str) -> Iterator[socket.socket]:
        """The script's input and output, less whatever the login printed first."""
        logger.debug("on %s: %s", self.url, script)
        marker = f"npuseal-{os.urandom(8).hex()}\n"
        # An old adbd takes no command over 4 KiB, so the script goes as input. One that is cut short never runs.
        reader = f'while IFS= read -r l; do [ "$l" != {marker.strip()} ] || {{ eval "$s"; exit; }}; s="$s$l\n"; done'
        with self._open(shlex.join(["exec", "sh", "-c", f"exec 2>/dev/null; echo {marker}s=; {reader}"])) as link:
            greeting = b""
            while not greeting.endswith(marker.encode()):
                self._wait(link, select.POLLIN, TIMEOUT_SECONDS)
                byte = self._receive(link, 1)
                if not byte or len(greeting) > MAX_GREETING_BYTES:
                    raise self.lost(f"its shell did not start {greeting[-200:].decode(errors='replace')}".strip())
                greeting += byte
            with contextlib.suppress(OSError):  # the next read tells why
                link.settimeout(TIMEOUT_SECONDS)
                link.sendall(f"{script}\n{marker}".encode(errors="surrogateescape"))
                link.settimeout(None)
            yield link

    def run(self, script: str, data: Bytes = b"", timeout: float = TIMEOUT_SECONDS) -> bytes:
        """What the script printed. It must succeed, and must read exactly the data: no end of file follows."""
        marker = f"npuseal-{os.urandom(8).hex()}"
        ending = re.compile(rb"%s (\d+)\n\Z" % marker.encode())
        reply, unsent = bytearray(), memoryview(data)
        with self.stream(f"(\n{script}\n) 2>&1; echo {marker} $?") as link:
            link.setblocking(False)  # noqa: FBT003
            while not (end := ending.search(reply, max(0, len(reply) - 64))):
                if self._wait(link, select.POLLIN | (select.POLLOUT if unsent else 0), timeout) == select.POLLOUT:
                    with contextlib.suppress(OSError):  # the next read tells why
                        unsent = unsent[link.send(unsent[: 1 << 20]) :]
                elif chunk := self._receive(link, 1 << 20):
                    reply += chunk
                else:
                    raise self.lost("the connection was lost")
                if len(reply) > MAX_REPLY_BYTES:
                    raise RefusedError(f"{self.url}: its reply is over the limit of {MAX_REPLY_BYTES:,} bytes")
        output = bytes(reply[: end.start()])
        if status := int(end[1]):
            said = output[-300:].decode(errors="replace").strip()
            raise RefusedError(f"{self.url}: a shell command ended with status {status}: {said}")
        return output

    def lost(self, reason: str) -> LostError:
        return LostError(f"{self.url}: {reason}", self.advice)

    def _wait(self, link: socket.socket, events: int, seconds: float) -> int:
        poll, deadline = select.poll(), time.monotonic() + seconds
        poll.register(link, events)
        while (left := deadline - time.monotonic()) > 0:
            if ready := poll.poll(min(left, 3600) * 1000):
                return ready[0][1]
        raise SilenceError(f"{self.url}: no answer in {seconds:g} seconds", self.advice)

    @staticmethod
    def _receive(link: socket.socket, size: int) -> bytes:
        try:
            return link.recv(size)
        except OSError:
            return b""


class Adb(Transport):
    advice = "`adb devices` must list this serial as `device`; one on a network needs `adb connect` first."

    def __init__(self, serial: str) -> None:
        self.url, self.serial = f"adb://{serial}", serial
        self._has_exec = True

    @contextlib.contextmanager
    def _open(self, command: str) -> Iterator[socket.socket]:
        import adbutils

        with contextlib.ExitStack() as stack:

            def request(service: str) -> socket.socket:
                device = adbutils.AdbClient(socket_timeout=TIMEOUT_SECONDS).device(self.serial)
                connection = stack.enter_context(device.open_transport(timeout=TIMEOUT_SECONDS))
                connection.send_command(service)
                connection.check_okay()
                return cast("socket.socket", connection.conn)

            try:
                try:
                    link = request(f"exec:{command}") if self._has_exec else None
                except adbutils.AdbError as error:
                    if str(error) != "closed":  # an adbd's answer for a service that it lacks
                        raise
                    link, self._has_exec = None, False
                # Before Android 5 there is only a terminal, which echoes and rewrites what passes until it is made raw.
                link = link or request(f"shell:stty raw -echo -iexten && {command}")
            except (adbutils.AdbError, OSError, EOFError, ValueError, subprocess.SubprocessError) as error:
                raise self.lost(str(error)) from None
            link.settimeout(None)
            yield link


class Ssh(Transport):
    advice = "`ssh` must reach this host without asking for a password or about its key."
    # The rest is the user's configuration. Nothing may prompt, try again, or put a terminal in the way.
    OPTIONS = ("BatchMode=yes", "ConnectionAttempts=1", "ClearAllForwardings=yes", "RemoteCommand=none")

    def __init__(self, url: str, host: str, user: str | None, port: str | None) -> None:
        self.url = url
        self.arguments = [*(("-l", user) if user else ()), *(("-p", port) if port else ()), "--", host]

    @contextlib.contextmanager
    def _open(self, command: str) -> Iterator[socket.socket]:
        ssh = ["ssh", "-T", *(f"-o{option}" for option in self.OPTIONS), *self.arguments, command]
        ours, theirs = socket.socketpair()
        with ours, tempfile.TemporaryFile() as log:
            try:
                with theirs:
                    process = subprocess.Popen(ssh, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=log)
            except OSError as error:
                raise BlockedError(f"ssh cannot be started: {error.strerror}", "Install OpenSSH's client.") from None
            try:
                with self._watched(process, ours):
                    yield ours
            except LostError as error:
                log.seek(0)
                said = log.read(MAX_GREETING_BYTES).decode(errors="replace").strip().splitlines()[-3:]
                raise type(error)("\n  ".join([error.message, *said]), error.hint) from None
            finally:
                process.kill()
                process.wait()

    @contextlib.contextmanager
    def _watched(self, process: subprocess.Popen[bytes], link: socket.socket) -> Iterator[None]:
        """To a stream's reader a lost connection is an early end. Only ssh's own status tells them apart."""
        try:
            yield
        finally:
            hangup = select.poll()
            hangup.register(link, select.POLLHUP)
            with contextlib.suppress(subprocess.TimeoutExpired):
                if process.wait(1 if hangup.poll(0) else 0) == 255:
                    raise self.lost("the connection was lost, or never made")


def transport_for(url: str) -> Transport:
    if adb := ADB_URL.fullmatch(url):
        return Adb(adb["serial"])
    if (ssh := SSH_URL.fullmatch(url)) and 0 < int(ssh["port"] or 22) < 1 << 16:
        return Ssh(url.removesuffix("/"), ssh["host"] or ssh["address"], ssh["user"], ssh["port"])
    raise InputError(f"expected a device as adb://SERIAL or ssh://[USER@]HOST[:PORT], found {url!r:.100}")
