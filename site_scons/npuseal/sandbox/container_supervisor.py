"""A program that looks after one container, from its creation to its removal. It alone speaks to the engine.

A container is the engine's child, so nothing that ends a build ends it. The supervisor leaves the build's session, and
removes the container as soon as the build hangs up or is interrupted. It imports nothing of npuseal's, to start fast.

Its argument is a socket. That brings one line of JSON, the order, and takes two back: {"image"} when the container
has started, and {"status"} when it is gone. {"error"} takes the place of either, and {} says that it was abandoned.
Its standard streams are the container's.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import docker

Message = dict[str, Any]


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    order = json.loads(control.makefile().readline())
    orphaned, held = os.pipe()
    if os.fork():  # this half stays where Ctrl-C reaches it, and the other half sees it go
        try:
            os.wait()
        finally:
            os._exit(0)
    os.setsid()
    os.close(held)

    def tell(message: Message) -> None:
        with contextlib.suppress(OSError):
            control.sendall(json.dumps(message).encode() + b"\n")

    def abandoned() -> Message:
        wait([control, orphaned])
        return {}

    try:
        tell(keep(order, tell, abandoned))
    except (docker.errors.DockerException, OSError) as error:
        tell({"error": reason(error)})
    os._exit(0)  # a thread may still be reading or writing


def keep(order: Message, tell: Callable[[Message], None], abandoned: Callable[[], Message]) -> Message:
    api = docker.APIClient(order["url"], version="auto")
    image = find_image(api, **order["image"])
    host = api.create_host_config(**order["host"], auto_remove=True)
    container = api.create_container(image, **order["config"], host_config=host, stdin_open=True)["Id"]
    try:
        # The engine drops a limit that its kernel lacks, and carries on.
        if api.inspect_container(container)["HostConfig"]["PidsLimit"] != host["PidsLimit"]:
            return {"error": "it cannot limit the number of processes"}
        events = api.events(since=1, filters={"container": container}, decode=True)
        with attached(api, container) as stream:
            api.start(container)
            tell({"image": image})
            endings: queue.SimpleQueue[Message] = queue.SimpleQueue()
            in_background(lambda: feed(stream))
            in_background(lambda: endings.put(abandoned()))
            in_background(lambda: endings.put(follow(stream, events, order["output_limits"])))
            return endings.get(timeout=order["seconds"])
    except queue.Empty:
        return {"status": None}
    finally:
        remove(api, container)


def find_image(api: docker.APIClient, tag: str, layer: str, archive: str) -> str:
    """Its ID. Nothing is ever pulled."""
    with contextlib.suppress(docker.errors.NotFound):
        if (found := api.inspect_image(tag))["RootFS"].get("Layers") == [layer]:
            return str(found["Id"])
    for step in api.load_image(Path(archive).read_bytes()):
        if "error" in step:
            raise docker.errors.DockerException(step["error"])
    return str(api.inspect_image(tag)["Id"])


@contextlib.contextmanager
def attached(api: docker.APIClient, container: str) -> Iterator[socket.socket]:
    response = api.attach_socket(container, dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1))
    stream = socket.socket(fileno=os.dup(response.fileno()))
    stream.settimeout(None)
    try:
        yield stream
    finally:
        stream.shutdown(socket.SHUT_RDWR)  # or the engine waits for us to take the rest of the output


def feed(stream: socket.socket) -> None:
    with contextlib.suppress(OSError):  # the program need not read it all
        while chunk := os.read(0, 1 << 16):
            stream.sendall(chunk)
        stream.shutdown(socket.SHUT_WR)


def follow(stream: socket.socket, events: Iterator[Message], limits: list[int | None]) -> Message:
    """Pass the output on until the program ends. The file size limit does not reach a pipe, so it is applied here."""
    frames, totals = stream.makefile("rb"), Counter[int]()
    outputs = {1: sys.stdout.buffer, 2: sys.stderr.buffer}
    try:
        with contextlib.suppress(ConnectionResetError):  # the program left some of its input
            while len(header := frames.read(8)) == 8:
                number, size = struct.unpack(">B3xI", header)
                totals[number] += size
                if (limit := limits[number - 1]) and totals[number] > limit:
                    return {"status": 128 + signal.SIGXFSZ}
                outputs[number].write(frames.read(size))
                outputs[number].flush()
        for event in events:
            if event["Action"] == "die":
                return {"status": int(event["Actor"]["Attributes"]["exitCode"])}
    except OSError as error:
        return {"error": reason(error)}
    return {"error": "it stopped while the container was running"}


def remove(api: docker.APIClient, container: str) -> None:
    with contextlib.suppress(docker.errors.NotFound):
        try:
            api.remove_container(container, force=True)
        except docker.errors.APIError as error:
            if error.status_code != 409:  # the engine is removing it already
                raise
            api.wait(container, timeout=60, condition="removed")


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def reason(error: BaseException) -> str:
    """The engine's own words, or the system's from under the SDK's four layers of wrapping."""
    cause: BaseException | None = error
    while cause:
        if words := getattr(cause, "explanation", None) or getattr(cause, "strerror", None):
            return str(words)
        cause = cause.__cause__ or cause.__context__
    return str(error)


if __name__ == "__main__":
    main()
