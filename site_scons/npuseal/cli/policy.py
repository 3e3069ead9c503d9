"""Check a built binary against a policy."""

import sys
from pathlib import Path

import click

from npuseal.build.binaries import prepare_check
from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH
from npuseal.policy import Report, check
from npuseal.policy.sarif import to_sarif
from npuseal.project import Project
from npuseal.text import printable

COLOURS = {"pass": "green", "fail": "red", "undecided": "red", "waived": "yellow"}


@click.command()
@click.argument("binary", type=PATH)
@click.option(
    "--policy", "policy_name", metavar="NAME|FILE", help="Such as run, run-openvx, hardening, no-npu, or your own."
)
@click.option("--graph", "graph_name", metavar="NAME", help="The graph that it must be for.")
@click.option("--param", "parameters", metavar="KEY=VALUE", multiple=True, help="A parameter of that graph.")
@click.option("--target", "target_name", metavar="NAME", help="The target that it must run on.")
@click.option("--nbg", type=PATH, help="The NBG that a runner must be pinned to.")
@click.option("--source", "sources", type=PATH, multiple=True, help="C++ to search as well.")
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
    pairs = tuple((each.partition("=")[0], each.partition("=")[2]) for each in parameters)
    rules, subject = prepare_check(Project.here(), binary, policy_name, graph_name, pairs, target_name, nbg, sources)
    report = check(rules, subject)
    if as_json or as_sarif:
        print_json(report.model_dump(mode="json") if as_json else to_sarif(report, str(binary)))
    else:
        against = {
            "policy": rules.name,
            "graph": subject.graph and subject.graph.name,
            "target": subject.target and subject.target.name,
        }
        click.echo(f"{binary} ({subject.elf.machine}): " + ", ".join(f"{k} {v}" for k, v in against.items() if v))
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
