"""Run a sealed or published runner."""

import sys
from pathlib import Path
from typing import get_args

import click

from npuseal.bundle.evidence import Mode
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH, prefix_option, sandbox_option
from npuseal.errors import InputError
from npuseal.execution.run import STANDARD_STREAM, Replayed, RunRequest, run_bundle
from npuseal.execution.settings import VIRTUAL, Settings
from npuseal.project import Project
from npuseal.text import format_facts, printable


@click.command()
@click.argument("subject", metavar="BUNDLE|GRAPH")
@click.argument("mode", type=click.Choice(get_args(Mode)))
@click.option("--device", "url", default=VIRTUAL, metavar="URL", help="virtual (default), adb://SERIAL or ssh://HOST.")
@click.option("--frames", type=click.IntRange(1, 1 << 30), help="How many: 1,201 for stream, else 10,000.")
@click.option(
    "--input", "source", metavar="FILE", help="For stream: .npy, .npz, raw frames, pictures or WAV; - is stdin."
)
@click.option("--codes", "are_codes", is_flag=True, help="For --input: its integers are codes, not a model's floats.")
@click.option("--output", metavar="FILE", help="For stream: .npy, .npz or raw frames; - is standard output.")
@click.option("--floats", "as_floats", is_flag=True, help="For stream: write real numbers, in float32, and not codes.")
@click.option("--pack", type=PATH, help="For stream: record the inputs and outputs in this new file.")
@click.option("--replay", type=PATH, help="For stream: answer from this pack, and use no device.")
@click.option("--image", type=PATH, metavar="DIR", help="Run GRAPH as published in this folder.")
@prefix_option
@sandbox_option
@json_option
def run(
    subject: str,
    mode: Mode,
    url: str,
    frames: int | None,
    source: str | None,
    are_codes: bool,
    output: str | None,
    as_floats: bool,
    pack: Path | None,
    replay: Path | None,
    image: Path | None,
    prefix: str,
    sandbox: str,
    as_json: bool,
) -> None:
    """Run the sealed runner, compare its results with the oracle's, and keep the evidence."""
    settings = Settings(device=url, sandbox=sandbox)
    request = RunRequest(mode, settings, frames, source, output, pack, replay, as_floats, _warn, are_codes)
    prints_frames = output == STANDARD_STREAM
    if as_json and prints_frames:
        raise InputError("--json and --output - would share standard output")
    project = Project.here()
    if image:
        from npuseal.publish.run import run_published

        done = run_published(project, image, prefix, subject, request)
    else:
        done = run_bundle(project, Path(subject), request)

    if isinstance(done, Replayed):
        title, facts = f"Replayed {replay}; nothing ran", {"recorded on": f"the {done.recorded.ran_on}"}
        report = {"verdict": "pass", "mode": mode, "replayed": done.recorded.model_dump()}
    else:
        title = f"{done.graph} {'passed' if done.is_compared else 'ran'} on {done.evidence.device}"
        if done.evidence.ran_on != "device":
            title += ", not on hardware"
        facts = done.evidence.summary | {"evidence": project.show(done.evidence_file)}
        report = done.evidence.model_dump(mode="json") | {"evidence": str(done.evidence_file)}
    if prints_frames:
        sys.stdout.buffer.writelines(done.outputs.chunks())
    if as_json:
        print_json(report)
    else:
        facts |= {label: str(name) for label, name in (("output", output), ("pack", pack)) if name}
        click.echo(format_facts(title, facts), err=prints_frames)


def _warn(text: str) -> None:
    click.echo(f"warning: {printable(text)}", err=True)
