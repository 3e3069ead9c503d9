"""Check a built binary against a policy."""

import sys
from pathlib import Path

import click

from npuseal import files
from npuseal.build.built import read_built_graph
from npuseal.bundle.members import binaries_of
from npuseal.cli import json_option, print_json
from npuseal.errors import InputError
from npuseal.policy import Report, Subject, check
from npuseal.policy.elf import parse_elf
from npuseal.policy.sarif import to_sarif
from npuseal.project import Project
from npuseal.text import decode_text, printable

FILE = click.Path(path_type=Path)
COLOURS = {"pass": "green", "fail": "red", "undecided": "red", "waived": "yellow"}


@click.command()
@click.argument("binary", type=FILE)
@click.option(
    "--policy", "policy_name", metavar="NAME|FILE", help="compile, run, library, hardening, no-npu, or your own."
)
@click.option("--graph", "graph_name", metavar="NAME", help="The graph that it must be for.")
@click.option("--param", "parameters", metavar="KEY=VALUE", multiple=True, help="A parameter of that graph.")
@click.option("--target", "target_name", metavar="NAME", help="The target that it must run on.")
@click.option("--nbg", type=FILE, help="The NBG that a runner must be pinned to.")
@click.option("--source", "sources", type=FILE, multiple=True, help="C++ to search as well.")
@json_option
@click.option("--sarif", "as_sarif", is_flag=True, help="Print SARIF 2.1.0.")
def policy(
    binary: Path,
    policy_name: str | None,
    graph_name: str | None,
    parameters: tuple[str, ...],
    target_name: str | None,
    nbg: Path | None,
    sources: tuple[Path, ...],
    as_json: bool,
    as_sarif: bool,
) -> None:
    """Decide from a binary's machine code what it can do. It is never run.

    For a program in build/TARGET/GRAPH, whatever you leave out is taken from that build.
    For any other, the default policy is hardening.
    """
    if (as_json and as_sarif) or (parameters and not graph_name):
        raise click.UsageError("--json and --sarif exclude each other, and --param needs --graph")
    project, elf = Project.here(), parse_elf(files.read(binary), str(binary))
    build = binary.absolute().parent.parent
    is_built = binary.absolute().parent.name in {"bin", "lib"} and (build / "graph.json").is_file()
    graph = None
    if graph_name:
        from npuseal.frontends.yaml.load import load_graph

        graph = load_graph(project, graph_name, tuple((p.partition("=")[0], p.partition("=")[2]) for p in parameters))
    if is_built:
        graph = graph or read_built_graph(build)
        policy_name = policy_name or {Path(file).name: name for name, file in binaries_of(build.name).items()}.get(
            binary.name
        )
        target_name = target_name or (build.parent.name if build.parent.name in project.targets() else None)
        nbg = nbg or (build / "graph.nb" if (build / "graph.nb").is_file() else None)
    rules = project.policy(policy_name or "hardening")
    rule_ids = {rule.id for rule in rules.rules}
    if sources and "source" not in rule_ids:
        raise InputError(f"the {rules.name} policy has no `source` rule", "Use --policy compile, or --policy run.")
    target_name = target_name or ("sim" if "indirect-branches" in rule_ids else None)
    subject = Subject(
        elf,
        target=project.target(target_name) if target_name else None,
        graph=graph,
        nbg=files.read(nbg) if nbg else None,
        sources=tuple((str(path), decode_text(files.read(path), str(path))) for path in sources),
    )
    report = check(rules, subject)
    if as_json or as_sarif:
        print_json(report.model_dump(mode="json") if as_json else to_sarif(report, str(binary)))
    else:
        against = {"policy": rules.name, "graph": graph and graph.name, "target": target_name}
        click.echo(f"{binary} ({elf.machine}): " + ", ".join(f"{k} {v}" for k, v in against.items() if v))
        _print_table(report)
    sys.exit(0 if report.verdict == "pass" else 1)


def _print_table(report: Report) -> None:
    for result in report.results:
        lines = [finding.describe() for finding in result.findings[:10]]
        lines += [f"and {len(result.findings) - 10} more; --json has them all"] * (len(result.findings) > 10)
        lines += filter(None, [result.note, result.fix and f"Fix: {result.fix}"])
        status = click.style(f"{result.status:16}", fg=COLOURS.get(result.status))
        click.echo(f"  {result.rule:21}{status}{printable((chr(10) + ' ' * 39).join(lines))}".rstrip())
    click.echo(f"Verdict: {report.verdict}")
