"""Start a project, see what it has, and build in it."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from npuseal.cli import VERBOSITY, json_option, print_facts, print_json
from npuseal.cli.options import FOLDER
from npuseal.errors import InputError
from npuseal.project import Project

Entry = tuple[dict[str, Any], dict[str, str]]  # for programs, and for people


@click.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
def init(folder: Path) -> None:
    """Start a project with an SConstruct and graphs/erf_mask."""
    Project.create(folder)
    click.echo(f"Started a project in {folder}. Next, in that folder: scons graph=erf_mask")


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def build(ctx: click.Context, arguments: tuple[str, ...]) -> None:
    """Run scons in this project, with the same arguments."""
    root = Project.here().root
    if not (root / "SConstruct").is_file():
        raise InputError(f"there is no SConstruct in {root} or above it", "Start a project with `npuseal init DIR`.")
    verbosity, passed = ctx.meta[VERBOSITY], []
    for word in arguments:
        if re.fullmatch(r"-v+|--verbose", word):  # to scons, -v means --version
            verbosity += word.count("v")
        else:
            passed.append(word)
    if verbosity:
        passed.insert(0, f"verbose={min(verbosity, 2)}")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "SCons", "-Q", "-D", *passed])  # noqa: S606


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the boards that this project can build for."""
    project = Project.here()

    def describe(name: str) -> Entry:
        target, file = project.target(name), project.show(project.target_file(name))
        facts = {
            "board": target.description,
            "chip": f"{target.chip.name}, product {target.chip.customer_id:#x}",
            "NBG versions": ", ".join(f"{version:#010x}" for version in target.nbg_versions),
            "usual driver": target.firmware.describe() if target.firmware else "",
            "origins": ", ".join(target.origins),
            "notes": " ".join(target.notes.split()),
            "file": file,
        }
        return target.model_dump(mode="json", exclude={"format", "name"}) | {"file": file}, facts

    _list("targets", project.targets(), describe, as_json=as_json)


@click.command()
@json_option
def graphs(as_json: bool) -> None:
    """List the graphs that this project can build, as their default parameters make them."""
    from npuseal.frontends.yaml.load import load_graph

    project = Project.here()

    def describe(name: str) -> Entry:
        graph, folder = load_graph(project, name), project.show(project.graph_folder(name))
        fields: dict[str, Any] = {"folder": folder, "contract": graph.is_contract, "tolerance": graph.tolerance}
        fields["operations"] = operations = Counter(node.op for node in graph.nodes)
        facts: dict[str, str] = {}
        for kind, names in (("input", graph.inputs), ("output", graph.outputs)):
            tensors = graph.select(names)
            fields[f"{kind}s"] = [tensor.model_dump(mode="json", exclude={"axis", "is_constant"}) for tensor in tensors]
            facts |= {f"{kind} {tensor.name}": tensor.describe() for tensor in tensors}
        nodes = ", ".join(f"{count} {op}" for op, count in operations.items()) or "none: a contract, for nbg=FILE"
        return fields, facts | {"nodes": nodes, "tolerance": str(graph.tolerance), "folder": folder}

    _list("graphs", project.graphs(), describe, as_json=as_json)


def _list(kind: str, names: Iterable[str], describe: Callable[[str], Entry], *, as_json: bool) -> None:
    """One broken file hides none of the others, but it sets the exit status."""
    entries: dict[str, Entry] = {}
    for name in sorted(names):
        try:
            entries[name] = describe(name)
        except InputError as error:
            entries[name] = {"error": str(error)}, {"error": " ".join(str(error).splitlines())}
    if as_json:
        print_json({kind: [{"name": name, **fields} for name, (fields, _) in entries.items()]})
    else:
        for name, (_, facts) in entries.items():
            print_facts(name, {label: text for label, text in facts.items() if text})
    if any("error" in fields for fields, _ in entries.values()):
        sys.exit(InputError.exit_status)
