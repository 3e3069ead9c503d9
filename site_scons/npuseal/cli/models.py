"""`npuseal import`. The extras are imported only when it runs."""

from collections import Counter
from pathlib import Path

import click

from npuseal import files
from npuseal.build.options import METHODS, parse_budget, parse_shapes
from npuseal.cli import print_facts
from npuseal.cli.options import PATH, accept_option, preprocess_option, sandbox_option
from npuseal.execution.settings import Settings
from npuseal.progress import showing_progress
from npuseal.project import Project
from npuseal.quantise import DEFAULT_BUDGET, Method
from npuseal.text import printable


def _names(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))


def _pairs(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"expected INPUT=OUTPUT, found {text!r}")
    return dict(text.partition("=")[::2] for text in texts)


@click.command("import")
@click.argument("model", type=PATH)
@click.option("--name", required=True, metavar="NAME", help="Write graphs/NAME/, which must not exist.")
@click.option("--inputs", default="", metavar="A,B", callback=_names, help="Start at these tensors of the model.")
@click.option("--outputs", default="", metavar="C,D", callback=_names, help="End at these tensors of the model.")
@click.option("--calibrate", type=PATH, metavar="FOLDER|DATA.npz", help="Quantise the model on these samples.")
@preprocess_option
@click.option(
    "--input", "takes", type=click.Choice(["model", "pixels"]), default="model", help="pixels: take RGB bytes."
)
@click.option("--budget", default=str(DEFAULT_BUDGET), show_default=True, help="Times the cycles of the 8-bit graph.")
@click.option("--target", default="sim", show_default=True, metavar="NAME", help="The chip that the search goes by.")
@sandbox_option
@click.option("--method", type=click.Choice(METHODS), default=METHODS[0], show_default=True, help="For --calibrate.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1,3,48,192", help="Fix an input's sizes.")
@click.option("--state", multiple=True, metavar="INPUT=OUTPUT", callback=_pairs, help="Carry an output to an input.")
@click.option("--stream", default="", metavar="AXIS", help="Take a frame of this time axis at a time.")
@click.option("--vectors", type=click.Choice(["made-up", "samples"]), default="made-up", help="samples: seal a few.")
@accept_option
@click.option("--save-qdq", type=PATH, metavar="FILE", help="Also write the quantised model as ONNX, to a new file.")
@click.option("--tolerance", type=click.IntRange(0, 0xFFFF), default=0, show_default=True, help="In codes.")
def import_(
    model: Path,
    name: str,
    inputs: list[str],
    outputs: list[str],
    calibrate: Path | None,
    preprocess: str | None,
    takes: str,
    budget: str,
    target: str,
    sandbox: str,
    method: Method,
    shapes: tuple[str, ...],
    state: dict[str, str],
    stream: str,
    vectors: str,
    accept: tuple[str, ...],
    save_qdq: Path | None,
    tolerance: int,
) -> None:
    """Turn a TFLite or ONNX model, or a part of one, into a graph to edit and build."""
    from npuseal.frontends.yaml.write import require_graph_name, save_graph
    from npuseal.importer import import_model

    project = Project.here()
    require_graph_name(name, "--name")
    for path in filter(None, (project.root / "graphs" / name, save_qdq)):
        files.require_new(path)
    with showing_progress(f"import of {name}"):
        imported = import_model(
            model,
            name,
            inputs=inputs,
            outputs=outputs,
            calibrate=calibrate,
            preprocess=preprocess,
            takes_pixels=takes == "pixels",
            method=method,
            budget=parse_budget(budget),
            target=target,
            project=project,
            settings=Settings(sandbox=sandbox),
            shapes=parse_shapes(shapes),
            state=state,
            stream=stream,
            tolerance=tolerance,
            accept=accept,
            seal_samples=vectors == "samples",
        )
    folder = save_graph(graph := imported.graph, project, imported.vectors)
    if save_qdq:
        files.write(save_qdq, imported.source.model.SerializeToString())
    for note in imported.notes:
        click.echo(printable(f"note: {note}"))
    facts = {f"input {each.name}": each.describe() for each in graph.select(graph.inputs)}
    facts |= {f"output {each.name}": each.describe() for each in graph.select(graph.outputs)}
    facts["nodes"] = ", ".join(f"{count} {op}" for op, count in Counter(n.op for n in graph.nodes).most_common())
    print_facts(
        f"Wrote {project.show(folder)}",
        facts
        | (graph.source.facts() if graph.source else {})
        | {"next": f"scons graph={name}" + f" target={target}" * (target != "sim")},
    )
