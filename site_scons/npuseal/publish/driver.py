"""Let an image's own driver judge a published NBG: start the sealed runner on it, and see what reaches the kernel."""

import logging
import re

from npuseal.bundle.libraries import BRIDGE_MARK
from npuseal.devices.driver import RealDriver
from npuseal.devices.kernels import interfaces
from npuseal.errors import BlockedError, RefusedError
from npuseal.execution import vendor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.modes import Runnable
from npuseal.nbg.relocation import read_program
from npuseal.nbg.submission import check_submission
from npuseal.publish.linking import DEFAULT_LOADER, Linkage
from npuseal.publish.loading import driver_of
from npuseal.schema import Bytes
from npuseal.targets.profile import DRIVER_LIBRARY, VERSION_MARKER
from npuseal.targets.runtimes import VIPLITE
from npuseal.targets.target import Target

logger = logging.getLogger(__name__)


def has_real_driver(linkage: Linkage) -> bool:
    driver = driver_of(linkage)
    return driver is not None and not re.search(BRIDGE_MARK, driver.elf.data)


def load_on_driver(context: ExecutionContext, target: Target, runnable: Runnable, linkage: Linkage) -> str:
    """Returns the driver's version. Raises RefusedError, or BlockedError if this driver cannot be made to judge."""
    version, graph = _version(linkage), runnable.graph
    try:
        program = read_program(runnable.members["graph.nb"])
    except RefusedError as error:
        raise BlockedError(error.message) from None
    logger.info("starting the runner of %s on the image's driver, %s", graph.name, version)
    system: dict[str, Bytes] = {name: each.elf.data for name, each in linkage.libraries.items()}
    loader = linkage.program.elf.interpreter or DEFAULT_LOADER
    system[loader] = linkage.tree.read(linkage.tree.resolve(loader))
    frame = runnable.random_frames(1)
    task = vendor.runner_task(runnable.members, "qualify", context.limits(graph, 1), frame)
    outcome, submission = RealDriver(target, version, system, context.simulator_files, context.sandbox).execute(task)
    if outcome.status != 0 or len(outcome.stdout) != graph.frame_bytes(graph.outputs):
        said = "".join(f"; {line}" for line in vendor.lines_that_matter(outcome.stderr))
        raise RefusedError(f"the runner fails on the image's driver, {version}: {outcome.ending}{said}")
    inputs, outputs = graph.unpack(graph.inputs, frame), graph.unpack(graph.outputs, outcome.stdout)
    try:
        check_submission(
            program, submission, *([each.tobytes() for each in some.values()] for some in (inputs, outputs))
        )
    except RefusedError as error:
        raise RefusedError(f"the image's driver, {version}, reads this NBG wrongly: {error.message}") from None
    return version


def _version(linkage: Linkage) -> str:
    if not has_real_driver(linkage):
        raise BlockedError("the runner loads no real driver here")
    for release, each in interfaces("vipcore").items():
        if each["library"] in linkage.libraries:
            return f"{VIPLITE.title} {release}"
    libraries = (each.elf.data for name, each in linkage.libraries.items() if name.startswith(DRIVER_LIBRARY))
    if not (marker := VERSION_MARKER.search(next(libraries, b""))):
        raise BlockedError(f"it loads no {DRIVER_LIBRARY} that states its version")
    return marker[1].decode()
