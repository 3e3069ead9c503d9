"""`npuseal onnx`: find bundles in a model. The `onnx` extra is imported only when a command runs."""

import dataclasses
from pathlib import Path

import click

from npuseal.build.options import METHODS, parse_shapes
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH, trust_option
from npuseal.project import Project
from npuseal.quantise import Method
from npuseal.text import printable


@click.group()
def onnx() -> None:
    """Say which of a model's nodes can run on the NPU."""


@onnx.command("audit")
@click.argument("model", type=PATH)
@click.option("--target", required=True, metavar="NAME", help="The chip to place it on.")
@click.option(
    "--bundle",
    "bundles",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="A bundle to match; repeat it for more. Default: the project's dist/*-TARGET.tar.",
)
@click.option("--calibrate", type=PATH, metavar="DATA.npz", help="Samples, so that float nodes count as supported.")
@click.option("--method", type=click.Choice(METHODS), default=METHODS[0], show_default=True, help="For --calibrate.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1,3,48,192", help="Fix an input's sizes.")
@trust_option
@json_option
def audit_model(
    model: Path,
    target: str,
    bundles: tuple[Path, ...],
    calibrate: Path | None,
    method: Method,
    shapes: tuple[str, ...],
    trust_file: Path | None,
    as_json: bool,
) -> None:
    """Say of every node whether an approved bundle holds it, one could, or it stays on the CPU.

    MODEL is a TFLite or ONNX file.
    """
    from npuseal.onnx.audit import audit
    from npuseal.onnx.candidates import load_candidates
    from npuseal.onnx.placement import place
    from npuseal.regions import ImportOptions

    project = Project.here()
    chip = project.target(target)
    candidates = load_candidates(project, target, bundles or None, trust_file)
    report = audit(place(model, candidates, ImportOptions(calibrate, method, parse_shapes(shapes))), chip)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        click.echo(printable(report.describe()))
