"""`npuseal nbg`: check one compiled graph and say what is in it."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from npuseal import files
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH
from npuseal.nbg import Nbg, Tensor, examine
from npuseal.project import Project
from npuseal.text import printable


@click.command()
@click.argument("file", type=PATH)
@click.option("--to-graph", "name", metavar="NAME", help="Write its inputs and outputs as the contract graphs/NAME.")
@json_option
def nbg(file: Path, name: str | None, as_json: bool) -> None:
    """Check a compiled graph (NBG) and describe it."""
    data = files.read(file)
    parsed, refusal = examine(data, str(file))
    advice = "" if name is None else _to_graph(Project.here(), name, data, file)
    if as_json:
        print_json(parsed.describe())
    else:
        for label, text in _rows(parsed):
            # Names come from the file, and must not be able to drive the terminal.
            click.echo(f"{label:<10} {text.encode('unicode_escape').decode()}")
    if advice:
        click.echo(printable(advice), err=as_json)
    if refusal:  # not raised, since with --json that would print a second object
        click.echo(f"npuseal: {refusal.verdict}: {refusal}", err=True)
        sys.exit(refusal.exit_status)


def _to_graph(project: Project, name: str, data: bytes, file: Path) -> str:
    """Returns what to do next."""
    from npuseal.frontends.contract import write_contract

    path, fitting = write_contract(project, name, data, str(file))
    targets = f"It fits: {', '.join(fitting)}." if fitting else "No target has its product and version; add one."
    command = shlex.join(["scons", f"graph={name}", f"target={fitting[0] if fitting else 'TARGET'}", f"nbg={file}"])
    return f"Wrote {project.show(path)}. {targets}\nPut test vectors in graphs/{name}/vectors/*.npz, then: {command}"


def _rows(parsed: Nbg) -> Iterator[tuple[str, str]]:
    yield "network", parsed.network_name
    yield "version", f"{parsed.version:#010x}"
    yield "product", f"{parsed.product:#010x}"
    if parsed.is_simulation_mode:
        yield "mode", "simulation: it is for the simulator's cut-down chip, and no board can run it"
    if parsed.crc_valid is None:
        yield "CRC", "unchecked: this version has none"
    else:
        yield "CRC", f"{parsed.stored_crc:#010x}, {'valid' if parsed.crc_valid else 'MISMATCH'}"
    yield "signature", parsed.signature
    for label, tensors in (("input", parsed.inputs), ("output", parsed.outputs)):
        yield from ((f"{label} {index}", _tensor(tensor)) for index, tensor in enumerate(tensors))
    layers = Counter(name or "(unnamed)" for name in parsed.layers)
    yield "layers", ", ".join(f"{count} {name}" for name, count in layers.most_common())
    for index, region in enumerate(region for region in parsed.regions if region.owner != "padding"):
        yield "" if index else "layout", f"{region.owner:<10} {region.size:>13,} bytes at {region.offset:,}"


def _tensor(tensor: Tensor) -> str:
    q = tensor.quantisation
    quantisation = {
        "none": "not quantised",
        "dynamic_fixed_point": f"fixed point at position {q.fixed_point_pos}",
        "affine": f"affine with scale {q.scale} and zero point {q.zero_point}",
    }[q.kind]
    return f"{tensor.name}: {tensor.dtype}, dims {list(tensor.dims)}, {quantisation}"
