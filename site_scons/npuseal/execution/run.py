"""One run of a sealed runner, or a replay of one, from the files that a user names to the files that it writes."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from npuseal import files
from npuseal.bundle.evidence import Evidence, Mode, evidence_folder
from npuseal.bundle.libraries import sealed_target
from npuseal.data.folders import is_media
from npuseal.devices.device import place_of
from npuseal.errors import InputError
from npuseal.execution import frames as frame_files
from npuseal.execution.context import ExecutionContext
from npuseal.execution.modes import FRAMES, Modes, Result, Runnable
from npuseal.execution.record import run_and_record
from npuseal.execution.settings import VIRTUAL, Settings
from npuseal.execution.spool import Spool, frames_in_chunk
from npuseal.execution.vendor import LoggingDevice, WrongResultsError
from npuseal.graph.model import Graph
from npuseal.project import Project

logger = logging.getLogger(__name__)

STANDARD_STREAM = "-"


@dataclass(frozen=True)
class RunRequest:
    """What to run, and where. Options that do not go together raise `InputError`."""

    mode: Mode
    settings: Settings
    frames: int | None = None
    source: str | None = None  # a file of inputs, or STANDARD_STREAM
    output: str | None = None  # a file for the outputs; with STANDARD_STREAM, the caller prints them
    pack: Path | None = None
    replay: Path | None = None
    as_floats: bool = False  # for `output`
    warn: Callable[[str], None] = logger.warning
    are_codes: bool = False  # whether integers in `source` are meant as codes, even where the model took floats

    def __post_init__(self) -> None:
        if self.mode != "stream" and (self.source or self.output or self.pack or self.replay):
            raise InputError("--input, --output, --pack and --replay are for stream")
        if self.frames and (self.source or self.mode == "qualify"):
            raise InputError("--frames does not go with qualify or --input")
        if self.as_floats and Path(self.output or "").suffix.lower() not in {".npy", ".npz"}:
            raise InputError("--floats needs --output with a .npy or .npz file")
        if self.replay and (self.is_live or self.pack):
            raise InputError("--replay does not go with --device or --pack")

    @property
    def is_live(self) -> bool:
        return self.settings.device != VIRTUAL

    def check_destinations(self, bundle: Path | None = None) -> None:
        """Before anything runs, since a run on a device is not to be repeated lightly."""
        if self.pack and self.pack.exists():
            raise InputError(f"{self.pack} exists, and a pack is never overwritten")
        taken = {path.resolve() for path in _paths(bundle, self.source, self.replay)}
        for path in _paths(self.output, self.pack):
            if path.resolve() in taken:
                raise InputError(f"{path} would be written over a file that this run needs", "Choose another name.")
            if (path.exists() and not path.is_file()) or any(parent.is_file() for parent in path.parents):
                raise InputError(f"{path}: expected a place for a file, found a folder, device or file in the way")
            taken.add(path.resolve())


@dataclass(frozen=True)
class Ran:
    graph: str
    outputs: Spool
    is_compared: bool
    evidence: Evidence
    evidence_file: Path


@dataclass(frozen=True)
class Replayed:
    outputs: Spool
    recorded: frame_files.PackManifest


def run_bundle(project: Project, path: Path, request: RunRequest) -> Ran | Replayed:
    """Verify a bundle and run it. The evidence is kept beside it."""
    request.check_destinations(path)
    return run(project, Runnable.of(project.verified(path).bundle), request, evidence_folder(path))


def run(
    project: Project, runnable: Runnable, request: RunRequest, folder: Path, root: Path | None = None
) -> Ran | Replayed:
    """`folder` takes the evidence. `root` is a root file system for the virtual device, in place of its own."""
    graph, count = runnable.view, request.frames or FRAMES.get(request.mode, 0)
    inputs, outputs = Spool(_inputs(runnable, request, count) if request.mode == "stream" else ()), Spool()
    frame_files.encode_outputs(graph, outputs, request.output or "")  # refuse a name that does not fit, before any run
    done: Ran | Replayed
    if request.replay:
        logger.info("replaying %s", request.replay)
        pack = files.read(request.replay)
        answers, recorded = frame_files.replay(pack, str(request.replay), runnable.digest, graph, inputs.whole())
        done = Replayed(Spool([answers]), recorded)
    else:
        modes = _modes(project, runnable, request.settings, root)
        work: dict[Mode, Callable[[], Result]] = {
            "qualify": modes.qualify,
            "stream": partial(modes.stream, inputs, outputs),
            "soak": partial(modes.soak, count),
            "bench": partial(modes.bench, count),
        }
        logger.info("running %s: %s on %s", graph.name, request.mode, request.settings.device)
        try:
            evidence, path = run_and_record(modes, request.mode, work[request.mode], folder)
        except WrongResultsError as error:
            if _write_outputs(graph, outputs, request):
                error.hint += f"\nThe wrong outputs are in {request.output}, for study."
            raise
        done = Ran(graph.name, outputs, evidence.verdict == "pass", evidence, path)
        if request.pack:
            ran_on = place_of(modes.logging_device.device)
            pack = frame_files.write_pack(runnable.digest, ran_on, inputs.whole(), outputs.whole())
            files.write(request.pack, pack, 0o444)
    _write_outputs(graph, done.outputs, request)
    return done


def _write_outputs(graph: Graph, outputs: Spool, request: RunRequest) -> bool:
    """Returns whether there was a file to write. What reads standard output must never get wrong values."""
    if not request.output or request.output == STANDARD_STREAM:
        return False
    logger.info("writing the outputs to %s", request.output)
    encoded = frame_files.encode_outputs(graph, outputs, request.output, as_floats=request.as_floats)
    files.write(Path(request.output), encoded)
    return True


def _paths(*names: str | Path | None) -> list[Path]:
    return [Path(name) for name in names if name and name != STANDARD_STREAM]


def _inputs(runnable: Runnable, request: RunRequest, count: int) -> Iterator[bytes]:
    graph = runnable.view.replace(source=None) if request.are_codes else runnable.view
    if (source := request.source) is None:
        viewed = replace(runnable, graph=graph)
        step = frames_in_chunk(len(viewed.mask))
        yield from (viewed.random_frames(min(step, count - start), start) for start in range(0, count, step))
    elif source == STANDARD_STREAM:
        yield from frame_files.read_inputs(graph, sys.stdin.buffer, source, request.warn)
    elif is_media(Path(source)):
        yield from frame_files.read_media(runnable.graph, Path(source))
    else:
        with files.opened(Path(source)) as stream:
            yield from frame_files.read_inputs(graph, stream, source, request.warn)


def _modes(project: Project, runnable: Runnable, settings: Settings, root: Path | None) -> Modes:
    target = sealed_target(runnable.members, runnable.graph.name, project.target(runnable.manifest.target))
    context = ExecutionContext(settings, project.device_records)
    context.require_runnable(target, has_sdk=not runnable.manifest.needs_tim_vx)
    device = context.device(target, root)
    runnable.require_loadable(target, settings)
    return Modes(runnable, context, LoggingDevice(device, project.root / "dist" / "logs"))
