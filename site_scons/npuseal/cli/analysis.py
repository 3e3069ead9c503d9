"""`npuseal profile` and `npuseal evaluate`. The extras are imported only when they are needed."""

import sys
from pathlib import Path

import click

from npuseal import files
from npuseal.analysis.costs import costs_of
from npuseal.bundle.evidence import evidence_folder
from npuseal.bundle.seal import open_bundle
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH, preprocess_option
from npuseal.errors import RefusedError


@click.command()
@click.argument("bundle", type=PATH)
@json_option
def profile(bundle: Path, as_json: bool) -> None:
    """Show each layer's engine and cost, as the vendor estimates them."""
    costs = costs_of(open_bundle(files.read(bundle), str(bundle)))
    if as_json:
        print_json(costs.model_dump(mode="json"))
    else:
        click.echo(costs.describe())


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--model", required=True, type=PATH, metavar="FILE", help="The original: TFLite or ONNX, float or not.")
@click.option("--data", required=True, type=PATH, metavar="FOLDER|DATA.npz", help="Samples, and any labels.")
@preprocess_option
@click.option("--task", type=click.Choice(["classify", "detect"]), default="classify", help="detect: a YOLO's mAP.")
@click.option("--labels", type=PATH, metavar="COCO.json", help="For detect, in place of YOLO's text files.")
@click.option("--classes", type=click.IntRange(1), help="For detect: how many, if key points or masks follow them.")
@click.option(
    "--at-least",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Exit with 1 if the bundle's accuracy or mAP50 is less; without labels, its top-1 agreement.",
)
@json_option
def evaluate(
    bundle: Path,
    model: Path,
    data: Path,
    preprocess: str | None,
    task: str,
    labels: Path | None,
    classes: int | None,
    at_least: float | None,
    as_json: bool,
) -> None:
    """Measure what quantisation and the chip cost against the original model.

    It computes the chip's arithmetic on the host, and keeps the result as evidence for the report.
    """
    from npuseal.conformance import evaluate as analysis
    from npuseal.conformance.detection import Detecting
    from npuseal.progress import showing_progress

    if (labels or classes) and task != "detect":
        raise click.UsageError("--labels and --classes go with --task detect")
    opened = open_bundle(files.read(bundle), str(bundle))
    if at_least is not None and task != "detect":
        analysis.require_scores(opened.graph)
    with showing_progress(f"evaluation of {bundle.name}"):
        found = analysis.evaluate(
            opened, model, data, preprocess, Detecting(labels, classes) if task == "detect" else None
        )
    evidence = str(analysis.record_evaluation(evidence_folder(bundle), opened, found))
    shortfall = found.shortfall(at_least) if at_least is not None else ""
    if as_json:
        verdict = {"verdict": "refused", "message": shortfall} if shortfall else {}
        figures = found.model_dump(mode="json") | {"labels": found.labels}
        print_json({"bundle": opened.digest, **figures, "evidence": evidence, **verdict})
    else:
        click.echo(found.describe(f"Evaluated {bundle}", {"evidence": evidence}))
    if shortfall:
        click.echo(f"npuseal: refused: {shortfall}", err=True)
        sys.exit(RefusedError.exit_status)
