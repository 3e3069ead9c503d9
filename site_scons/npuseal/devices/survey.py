"""Look at a live device, changing nothing."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from npuseal.devices import kernel_log
from npuseal.devices.transport import Transport
from npuseal.errors import BlockedError
from npuseal.schema import validate
from npuseal.targets.profile import VERSION_MARKER, DeviceNode, Profile, Survey

logger = logging.getLogger(__name__)

SCRIPT = Path(__file__).with_suffix(".sh")
PLAIN_FACTS = ("machine", "kernel", "user", "boot_id", "tainted", "sdk_dir")
NODE = "/dev/galcore"
LIBRARY_FOLDERS = (
    "/usr/lib",
    "/usr/lib64",
    "/usr/lib/aarch64-linux-gnu",
    "/lib",
    "/lib64",
    "/vendor/lib64",
    "/vendor/lib",
)


def survey(transport: Transport, profile: Profile, paths: Iterable[str] = ()) -> Survey:
    """`paths` are looked for, besides those that the profile names."""
    logger.info("reading the state of %s", transport.url)
    settings = {
        "node": profile.node or NODE,
        "module": profile.module,
        "asked": "\n".join([*profile.absent, *paths]),
        "libraries": "\n".join(profile.libraries),
        "folders": "\n".join([*profile.library_path, *LIBRARY_FOLDERS]),
    }
    assignments = "".join(f"{name}={shlex.quote(value)}\n" for name, value in settings.items())
    output = transport.run(f"exec 2>/dev/null\n{assignments}{SCRIPT.read_text()}")
    return parse_survey(output, transport.url, transport.serial, profile.module)


def parse_survey(output: bytes, url: str, transport_serial: str | None = None, module: str = "galcore") -> Survey:
    facts, has_log, log = output.decode(errors="replace").partition("\nlog\t\t\n")
    rows: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for line in facts.split("\n"):
        key, name, value, *_ = *line.split("\t", 2), "", ""
        rows[key].append((name.strip(), value.strip()))

    def names(key: str) -> list[str]:
        return [name for name, _ in rows[key]]

    def values(key: str) -> list[str]:
        return [value for _, value in rows[key] if value]

    if missing := names("missing"):
        raise BlockedError(f"{url} lacks these commands: {', '.join(missing)}", "BusyBox has them all.")
    driver = kernel_log.VERSION.search(" ".join(values("driver")))
    marker = VERSION_MARKER.search(" ".join(values("marker")).encode())
    free = re.search(r" (\d{1,15}) +\d+% ", " ".join(values("free")))
    fields = {
        **{key: found[0] for key in PLAIN_FACTS if (found := values(key))},
        "serial": next(iter(values("serial")), transport_serial),
        "simulator_files": names("simulator"),
        "node": _node(*rows["node"][0]) if rows["node"] else None,
        "holders": names("holder"),
        "hidden_processes": len(rows["hidden"]),
        "parameters": dict(rows["parameter"]),
        "driver_version": driver[0] if driver else kernel_log.announced_version(log, module),
        "library_version": marker and marker[1].decode(),
        "libraries": dict(rows["library"]),
        "present": names("present"),
        "alerts": kernel_log.alerts(log, module) if has_log else None,
        "free_kib": free and free[1],
        "temperature": {
            zone: int(value) / 1000 for zone, value in rows["temperature"] if re.fullmatch(r"-?[0-9]{1,7}", value)
        },
    }
    return validate(Survey, fields, url)


def _node(access: str, listing: str) -> DeviceNode:
    numbers = re.search(r" ([0-9]{1,9}), +([0-9]{1,9}) ", listing)
    major, minor = map(int, numbers.groups()) if numbers else (None, None)
    return DeviceNode(mode=listing[:10], major=major, minor=minor, accessible=bool(access))
