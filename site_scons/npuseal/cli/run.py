"""Run a sealed or published runner."""

import posixpath
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import click

from npuseal import files
from npuseal.cli import json_option, print_json
from npuseal.cli.sandbox import sandbox_option
from npuseal.devices.device import place_of
from npuseal.errors import InputError
from npuseal.execution import frames as frame_files
from npuseal.execution.context import ExecutionContext
from npuseal.execution.modes import FRAMES, Modes, Runnable
from npuseal.execution.record import run_and_record
from npuseal.execution.settings import VIRTUAL, Settings
from npuseal.execution.vendor import LoggingDevice
from npuseal.project import Project
from npuseal.publish.prefix import DEFAULT_PREFIX, InstallPrefix
from npuseal.text import format_facts
from npuseal.trust.evidence import Mode, evidence_folder

PATH = click.Path(path_type=Path)


@click.command()
@click.argument("subject", metavar="BUNDLE|GRAPH")
@click.argument("mode", type=click.Choice(get_args(Mode)))
@click.option("--device", "url", default=VIRTUAL, metavar="URL", help="virtual (default), adb://SERIAL or ssh://HOST.")
@click.option("--frames", type=click.IntRange(1, 1 << 30), help="How many: 1,201 for stream, else 10,000.")
@click.option("--input", "source", metavar="FILE", help="For stream: .npy, .npz or raw frames; - is standard input.")
@click.option("--output", metavar="FILE", help="For stream: the same kinds; - is standard output.")
@click.option("--pack", type=PATH, help="For stream: record the inputs and outputs in this new file.")
@click.option("--replay", type=PATH, help="For stream: answer from this pack, and use no device.")
@click.option("--image", type=PATH, metavar="DIR", help="Run GRAPH as published in this folder.")
@click.option("--prefix", default=DEFAULT_PREFIX, show_default=True, help="The folder in the image.")
@sandbox_option
@json_option
def run(
    subject: str,
    mode: Mode,
    url: str,
    frames: int | None,
    source: str | None,
    output: str | None,
    pack: Path | None,
    replay: Path | None,
    image: Path | None,
    prefix: str,
    sandbox: str,
    as_json: bool,
) -> None:
    """Run the sealed runner, compare its results with the oracle's, and keep the evidence."""
    options, is_live = Settings(device=url, sandbox=sandbox), url != VIRTUAL
    mistakes = {
        "--input, --output, --pack and --replay are for stream": mode != "stream"
        and (source or output or pack or replay),
        "--frames does not go with qualify or --input": frames and (source or mode == "qualify"),
        "--replay does not go with --device or --pack": replay and (is_live or pack),
        "--image runs on the virtual device alone": image and is_live,
        "--json and --output - would share standard output": as_json and output == "-",
        f"{pack} exists, and a pack is never overwritten": pack and pack.exists(),
    }
    for message in filter(mistakes.get, mistakes):
        raise InputError(message)
    _check_destinations([output, pack], [None if image else subject, source, replay])
    project = Project.here()
    runnable = _published(project, image, prefix, subject) if image else _sealed(project, Path(subject))
    graph, count = runnable.graph, frames or FRAMES.get(mode, 0)
    inputs = _inputs(runnable, source, count) if mode == "stream" else b""
    frame_files.encode_outputs(graph, b"", output or "")  # refuse a name that does not fit before anything runs
    if replay:
        outputs, recorded = frame_files.replay(files.read(replay), str(replay), runnable.digest, graph, inputs)
        title, facts = f"Replayed {replay}; nothing ran", {"recorded on": f"the {recorded.ran_on}"}
        report = {"verdict": "pass", "mode": mode, "replayed": recorded.model_dump()}
    else:
        modes = _modes(project, runnable, options, image)
        work = modes.qualify if mode == "qualify" else partial(getattr(modes, mode), inputs or count)
        folder = project.root / "dist" / "images.evidence" if image else evidence_folder(Path(subject))
        result, evidence, path = run_and_record(modes, mode, work, folder)
        outputs = result.outcome.stdout
        verb = "passed" if result.comparison else "ran"
        title = f"{graph.name} {verb} on {evidence.device}" + ", not on hardware" * (evidence.ran_on != "device")
        facts = evidence.summary | {"evidence": project.show(path)}
        report = evidence.model_dump(mode="json") | {"evidence": str(path)}
        if pack:
            files.write(
                pack,
                frame_files.write_pack(runnable.digest, place_of(modes.logging_device.device), inputs, outputs),
                0o444,
            )
    if output == "-":
        sys.stdout.buffer.write(outputs)
    elif output:
        files.write(Path(output), frame_files.encode_outputs(graph, outputs, output))
    if as_json:
        print_json(report)
    else:
        facts |= {label: str(name) for label, name in (("output", output), ("pack", pack)) if name}
        click.echo(format_facts(title, facts), err=output == "-")


def _check_destinations(written: Sequence[str | Path | None], read: Sequence[str | Path | None]) -> None:
    """Before anything runs, since a run on a device is not to be repeated lightly."""
    taken = {Path(name).resolve() for name in read if name and name != "-"}
    for path in (Path(name) for name in written if name and name != "-"):
        if path.resolve() in taken:
            raise InputError(f"{path} would be written over a file that this run needs", "Choose another name.")
        if (path.exists() and not path.is_file()) or any(parent.is_file() for parent in path.parents):
            raise InputError(f"{path}: expected a place for a file, found a folder, device or file in the way")
        taken.add(path.resolve())


def _sealed(project: Project, path: Path) -> Runnable:
    bundle = project.verified(path).bundle
    return Runnable(bundle.digest, bundle.manifest, bundle.graph, bundle.members)


def _published(project: Project, image: Path, prefix: str, graph: str) -> Runnable:
    from npuseal.images import open_image
    from npuseal.publish.audit import current_version

    if not image.is_dir():
        raise InputError(f"{image}: expected a folder", "Only a root file system in a folder can be run from.")
    with open_image(image) as tree:
        found = current_version(project, InstallPrefix.at(tree, prefix), graph)
    return Runnable(posixpath.basename(found.folder), found.manifest, found.graph, found.files)


def _inputs(runnable: Runnable, source: str | None, count: int) -> bytes:
    if source is None:
        return runnable.random_frames(count)
    data = sys.stdin.buffer.read() if source == "-" else files.read(Path(source))
    return frame_files.decode_inputs(runnable.graph, data, source)


def _modes(project: Project, runnable: Runnable, options: Settings, image: Path | None) -> Modes:
    target, context = project.target(runnable.manifest.target), ExecutionContext(options, project.device_records)
    context.require_runnable(target, has_sdk=runnable.manifest.linked_against == "sdk")
    return Modes(runnable, context, LoggingDevice(context.device(target, image), project.root / "dist" / "logs"))
