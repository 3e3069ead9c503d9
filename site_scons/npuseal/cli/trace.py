"""`npuseal trace`."""

import sys
from pathlib import Path

import click

from npuseal.build.build import Build
from npuseal.build.options import parse_options
from npuseal.build.trace import Trace
from npuseal.build.trace import trace as trace_graph
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH, sandbox_option
from npuseal.devices.device import place_of
from npuseal.errors import InputError, RefusedError
from npuseal.execution.settings import VIRTUAL
from npuseal.project import Project
from npuseal.text import count, printable, shorten


@click.command()
@click.argument("graph", metavar="GRAPH|MODEL")
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--target", default="sim", show_default=True, metavar="NAME")
@click.option("--data", type=PATH, metavar="FILE", help="Inputs as .npz, .npy or raw frames; by default, the vectors.")
@click.option("--device", default=VIRTUAL, metavar="URL", help="virtual (default), adb://SERIAL or ssh://HOST.")
@sandbox_option
@json_option
def trace(
    graph: str, arguments: tuple[str, ...], target: str, data: Path | None, device: str, sandbox: str, as_json: bool
) -> None:
    """Give each node's error, and name the first that is wrong. KEY=VALUE is as for scons."""
    project = Project.here()
    kind = "model" if graph not in project.graphs() and Path(graph).is_file() else "graph"
    given = {kind: graph, "target": target, "device": device, "sandbox": sandbox}
    options = parse_options([*given.items(), *(each.partition("=")[::2] for each in arguments)], project, Path.cwd())
    if len(options.names) != 1 or len(options.targets) != 1 or options.nbg:
        raise InputError("expected one graph and one target, and no nbg=", "A trace compiles the graph again.")
    found = trace_graph(Build(project, options, options.targets[0], options.names[0]), data)
    if as_json:
        print_json(
            {
                "verdict": RefusedError.verdict if found.fault else "pass",
                "ran_on": place_of(found.device),
                "frames": found.frames,
                "nodes": [each.model_dump(mode="json") | {"wrong": each.is_wrong} for each in found.errors],
                "first_wrong": found.first_wrong and found.first_wrong.nodes[0],
                "message": found.fault or "",
            }
        )
    else:
        click.echo(printable("\n".join(_lines(options.names[0], found))))
    sys.exit(RefusedError.exit_status if found.fault else 0)


def _lines(name: str, found: Trace) -> list[str]:
    place = found.device.description + ", not on hardware" * (place_of(found.device) != "device")
    rows = [("node", "rule", "values", "differing", "from ideal", "bound", "")]
    for each in found.errors:
        differing = "-" if each.differing is None else f"{each.differing:,}"
        figures = f"{each.values:,}", differing, str(each.ideal_error), str(each.bound)
        rows.append((shorten(" + ".join(each.nodes), 48), each.rule, *figures, "WRONG" * each.is_wrong))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join(f"{cell:{'<' if column < 2 else '>'}{widths[column]}}" for column, cell in enumerate(row)).rstrip()
        for row in rows
    ]
    return [f"{name} on {place}: {count(found.frames, 'frame')}", *table, found.fault or "Every node is right."]
