"""NBGs for real chips, and images with a board's driver: a small one of our own, or the vendor's."""

import os
import re
import shutil
from functools import cache
from pathlib import Path

from binaries import CROSS
from bundles import DEFAULTS
from npuseal.backend.lowerings import lower
from npuseal.conformance.vectors import xorshift32
from npuseal.devices.driver import RealDriver
from npuseal.execution import vendor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.nbg.relocation import read_program
from npuseal.nbg.submission import check_submission
from npuseal.targets.profile import VERSION_MARKER
from npuseal.targets.runtimes import DRIVER_LIBRARIES
from projects import REPOSITORY
from sketches import prober

DRIVER = (REPOSITORY / "tests/programs/driver.c").read_text()
FAULTS = re.findall(r"\w+", re.search(r"enum \{(.*?)}", DRIVER, re.DOTALL)[1])
# A folder for each release, with its libraries anywhere inside.
FIRMWARE = Path(folder) if (folder := os.environ.get("NPUSEAL_FIRMWARE_CORPUS")) else None
CONTEXT = ExecutionContext(Settings(runtime="openvx"))


def exported(graph, target="a311d"):
    """The vendor's NBG for the real chip."""
    probe = prober(CONTEXT, target)
    return vendor.compile_once(probe.compiler, "export", probe.task(graph, lower(graph), is_export=True))


@cache
def own_driver(fault="NONE", patch=8):
    flags = ["-shared", "-fPIC", "-w", f"-DFAULT={fault}", f"-DPATCH={patch}"]
    gal = CROSS.build([*flags, "a.c"], {"a.c": b'char version[] = "$VERSION$6.4.%d:1234$";' % patch}, driver="gcc")
    inputs = {"a.c": DRIVER.encode(), "libGAL.so": gal}
    return {
        "libGAL.so": gal,
        "libOpenVX.so": CROSS.build([*flags, "-Wl,--no-as-needed", *inputs], inputs, driver="gcc"),
    }


def real_driver(release):
    return {path.name: path.read_bytes() for path in (FIRMWARE / release).rglob("lib*.so*")}


def root_with(libraries, folder):
    """The virtual device's root, with a driver in place of its bridges."""
    bridges = shutil.ignore_patterns("libtim-vx*", *DRIVER_LIBRARIES)
    shutil.copytree(CONTEXT.simulator_files.root, folder, ignore=bridges)
    for name, content in libraries.items():
        (folder / "lib64" / name).write_bytes(content)
    return folder


def load(libraries, graph, shipped, original, target="a311d", seconds=60):
    """Start a runner for `shipped` on a driver, and hold what that submits against `original`. Returns the outcome."""
    target, root = DEFAULTS.target(target), CONTEXT.simulator_files.root
    system = {path.name: path.read_bytes() for path in (root / "lib64").iterdir()} | libraries
    system["/lib/ld-linux-aarch64.so.1"] = (root / "lib/ld-linux-aarch64.so.1").read_bytes()
    version = VERSION_MARKER.search(libraries["libGAL.so"])[1].decode()
    members = {"bin/run": CONTEXT.programs(target).runner(graph, shipped).binary, "graph.nb": shipped}
    frame = (xorshift32(graph.frame_bytes(graph.inputs)) % 60 + 1).tobytes()
    limits = CONTEXT.limits(graph, 1).model_copy(update={"wall_seconds": seconds})
    driver = RealDriver(target, version, system, CONTEXT.simulator_files, CONTEXT.sandbox)
    outcome, submission = driver.execute(vendor.runner_task(members, "qualify", limits, frame))
    if outcome.status == 0:
        tensors = graph.unpack(graph.inputs, frame), graph.unpack(graph.outputs, outcome.stdout)
        check_submission(read_program(original), submission, *([x.tobytes() for x in t.values()] for t in tensors))
    return outcome
