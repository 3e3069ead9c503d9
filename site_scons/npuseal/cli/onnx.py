"""`npuseal onnx`: graphs from ONNX models, and back. The `onnx` extra is imported only when a command runs."""

import dataclasses
from collections import Counter
from pathlib import Path

import click

from npuseal import files
from npuseal.cli import json_option, print_facts, print_json
from npuseal.errors import InputError
from npuseal.project import Project
from npuseal.text import printable

FILE = click.Path(path_type=Path)


@click.group()
def onnx() -> None:
    """Make graphs from ONNX models, and say which of their nodes can run on the NPU."""


def _names(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))


@onnx.command("import")
@click.argument("model", type=FILE)
@click.option("--name", required=True, metavar="NAME", help="Write graphs/NAME/, which must not exist.")
@click.option("--inputs", default="", callback=_names, metavar="A,B", help="Start at these tensors of the model.")
@click.option("--outputs", default="", callback=_names, metavar="C,D", help="End at these tensors of the model.")
@click.option("--calibrate", "data", type=FILE, metavar="DATA.npz", help="Quantise a float model on these samples.")
@click.option("--save-qdq", type=FILE, metavar="FILE", help="Also write the quantised model, which must not exist.")
@click.option("--tolerance", type=click.IntRange(0, 0xFFFF), default=1, show_default=True, help="In codes.")
def import_model(
    model: Path,
    name: str,
    inputs: list[str],
    outputs: list[str],
    data: Path | None,
    save_qdq: Path | None,
    tolerance: int,
) -> None:
    """Turn a quantised (QDQ) model, or a part of one, into a graph."""
    from pydantic import TypeAdapter, ValidationError

    from npuseal.frontends.onnx.calibration import calibrate
    from npuseal.frontends.onnx.part import take_part
    from npuseal.frontends.onnx.source import Source
    from npuseal.frontends.yaml.write import files_of, graph_of, require_new, write_folder
    from npuseal.graph.arrays import parse_npz
    from npuseal.schema import Name

    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError:
        expected = "a letter or digit, then up to 63 letters, digits, _ and -"
        raise InputError(f"--name: expected {expected}, found {name!r}") from None
    project = Project.here()
    folder = project.root / "graphs" / name
    for path in filter(None, (folder, save_qdq)):
        require_new(path)
    source = Source.read(model)
    if data:
        source = calibrate(source, parse_npz(files.read(data), str(data)), str(data), [*inputs, *outputs])
    elif not source.is_quantised:
        hint = "For a float model, give samples of its inputs with --calibrate DATA.npz."
        raise InputError(f"{model}: expected a QDQ model, found no QuantizeLinear or DequantizeLinear node", hint)
    part = take_part(source, inputs, outputs)
    contents = files_of(part, tolerance)
    graph = graph_of(name, contents)
    if save_qdq:
        files.write(save_qdq, source.model.SerializeToString())
    write_folder(folder, contents)
    for note in part.notes:
        click.echo(printable(f"note: {note}"))
    facts = {f"input {each.name}": each.describe() for each in graph.select(graph.inputs)}
    facts |= {f"output {each.name}": each.describe() for each in graph.select(graph.outputs)}
    facts["nodes"] = ", ".join(f"{count} {op}" for op, count in Counter(n.op for n in graph.nodes).most_common())
    print_facts(f"Wrote {project.show(folder)}", facts | {"next": f"scons graph={name}"})


@onnx.command("audit")
@click.argument("model", type=FILE)
@click.option("--target", required=True, metavar="NAME", help="The chip to place it on.")
@click.option(
    "--bundle",
    "bundles",
    type=FILE,
    multiple=True,
    metavar="FILE",
    help="A bundle to match; repeat it for more. Default: the project's dist/*-TARGET.tar.",
)
@click.option("--trust", type=FILE, metavar="FILE", help="The trust file; policy/trust.json by default.")
@json_option
def audit_model(model: Path, target: str, bundles: tuple[Path, ...], trust: Path | None, as_json: bool) -> None:
    """Say of every node whether an approved bundle holds it, one could, or it stays on the CPU."""
    from npuseal.frontends.onnx.source import Source
    from npuseal.onnx.audit import audit
    from npuseal.onnx.candidates import load_candidates
    from npuseal.onnx.placement import Placement

    project = Project.here()
    chip = project.target(target)
    report = audit(Placement(Source.read(model), load_candidates(project, target, bundles or None, trust)), chip)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        click.echo(printable(report.describe()))
