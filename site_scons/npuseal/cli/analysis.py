"""`npuseal profile` and `npuseal evaluate`. The extras are imported only when they are needed."""

import sys
from pathlib import Path

import click

from npuseal import files
from npuseal.analysis.costs import costs_of
from npuseal.bundle.evidence import evidence_folder
from npuseal.bundle.seal import open_bundle
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH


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
@click.option("--data", required=True, type=PATH, metavar="DATA.npz", help="Samples of each input, and any `labels`.")
@json_option
def evaluate(bundle: Path, model: Path, data: Path, as_json: bool) -> None:
    """Measure what quantisation and the chip cost against the original model.

    It computes the chip's arithmetic on the host, and keeps the result as evidence for the report.
    """
    from rich.console import Console
    from rich.progress import Progress

    from npuseal.conformance import evaluate as analysis

    opened = open_bundle(files.read(bundle), str(bundle))
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Evaluating", total=None)
        found = analysis.evaluate(opened, model, data, lambda done, of: bar.update(task, completed=done, total=of))
    evidence = str(analysis.record_evaluation(evidence_folder(bundle), opened, found))
    if as_json:
        print_json({"bundle": opened.digest, **found.model_dump(mode="json"), "evidence": evidence})
    else:
        click.echo(found.describe(f"Evaluated {bundle}", {"evidence": evidence}))
