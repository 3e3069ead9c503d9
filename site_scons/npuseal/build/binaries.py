"""Check one binary as its build did."""

from collections.abc import Sequence
from pathlib import Path

from npuseal import files
from npuseal.build.options import Pairs
from npuseal.build.outputs import read_arithmetic, read_graph, read_plan
from npuseal.bundle.members import binaries_of
from npuseal.errors import InputError
from npuseal.policy import Policy, Subject
from npuseal.policy.elf import parse_elf
from npuseal.project import Project
from npuseal.schema import parse_json
from npuseal.targets.runtimes import RUNTIMES, TIMVX
from npuseal.targets.target import Abi
from npuseal.text import decode_text


def prepare_check(
    project: Project,
    binary: Path,
    policy: str | None,
    graph_name: str | None,
    parameters: Pairs,
    target: str | None,
    nbg: Path | None,
    sources: Sequence[Path],
) -> tuple[Policy, Subject]:
    """For a program in build/TARGET/GRAPH, whatever is not named is taken from that build."""
    elf, folder = parse_elf(files.read(binary), str(binary)), binary.absolute().parent.parent
    graph = plan = arithmetic = abi = None
    if graph_name:
        from npuseal.frontends.yaml.load import load_graph

        graph = load_graph(project, graph_name, parameters)
    if binary.absolute().parent.name in {"bin", "lib"} and (folder / "graph.json").is_file():
        if graph is None:
            graph, plan = read_graph(folder), read_plan(folder)
        arithmetic = read_arithmetic(folder)
        if kind := {Path(file).name: kind for kind, file in binaries_of(folder.name).items()}.get(binary.name):
            runtime = next((each for each in RUNTIMES.values() if set(each.libraries) & set(elf.needed)), TIMVX)
            policy = policy or runtime.policy(kind)
            if not target and (built := folder / "abi" / f"{kind}.json").is_file():  # which sdk= may have chosen
                abi = parse_json(Abi, files.read(built), str(built))
        target = target or (folder.parent.name if folder.parent.name in project.targets() else None)
        nbg = nbg or (folder / "graph.nb" if (folder / "graph.nb").is_file() else None)
    rules = project.policy(policy or "hardening")
    rule_ids = {rule.id for rule in rules.rules}
    if sources and "source" not in rule_ids:
        raise InputError(f"the {rules.name} policy has no `source` rule", "Use --policy compile, or --policy run.")
    target = target or ("sim" if "indirect-branches" in rule_ids else None)
    board = project.target(target) if target else None
    if board and abi and not board.abi.names_tim_vx:
        board = board.with_vtables(abi.vtables)
    return rules, Subject(
        elf,
        target=board,
        graph=graph,
        nbg=files.read(nbg) if nbg else None,
        sources=tuple((str(path), decode_text(files.read(path), str(path))) for path in sources),
        sealed_plan=plan,
        sealed_arithmetic=arithmetic,
    )
