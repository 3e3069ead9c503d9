"""./run python docs/generate.py: write the pages that come from definitions in the code."""

from collections.abc import Iterable
from pathlib import Path

from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import Operation
from npuseal.policy.rules import RULES
from npuseal.project import Project

DOCS = Path(__file__).resolve().parent


def page(title: str, introduction: str, columns: list[str], rows: Iterable[list[str]]) -> str:
    table = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"# {title}", "", "<!-- Written by docs/generate.py. -->", "", introduction, "", *table, ""])


def names(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def rules() -> str:
    project = Project(DOCS.parent)
    used = {
        name: {rule.id for rule in project.policy(name).rules} for name in project.policies() if name != "generated"
    }
    rows = (
        [
            f"`{rule.id}`",
            rule.proves,
            rule.cannot_see,
            names(rule.model_fields),
            ", ".join(name for name in used if rule.id in used[name]),
        ]
        for rule in RULES.values()
    )
    introduction = "Rule ids are stable. [Policy](policy.md) says how to apply the rules and set their values."
    return page("Policy rules", introduction, ["Rule", "Proves", "Cannot see", "Values", "In"], rows)


def operations() -> str:
    def attributes(operation: type[Operation]) -> str:
        fields = operation.model_fields
        defaults = {field.alias or name: field.default for name, field in fields.items()}
        return ", ".join(
            f"`{name}`" + (f" = {default:.7g}" if isinstance(default, int | float) else "")
            for name, default in defaults.items()
        )

    rows = (
        [f"`{name}`", each.takes, attributes(each), " ".join(each.__doc__.split())]
        for name, each in sorted(OPERATIONS.items())
    )
    introduction = """\
Names, attributes and axis order are ONNX's. A node's inputs and output are all `uint8`, all `int8` or all `float16`.
A bias is `int32`, with the input's scale times the weights' and zero point 0; for `float16` it is `float32`.
Per-channel weights work, but on some chips they take the vendor's compiler many seconds for each layer.
The vendor's optimiser refuses a few valid graphs, such as some with a Slice after a Transpose; the build then fails.

Every operation is tested on the simulator, and none has run on hardware. To add one, write one class in
`site_scons/npuseal/graph/ops/`: it gives the attributes, shape rule, type rule, oracle and TIM-VX constructor."""
    return page("Operations", introduction, ["Operation", "Inputs", "Attributes", "Notes"], rows)


PAGES = {"rules.md": rules, "operations.md": operations}

if __name__ == "__main__":
    for file, generate in PAGES.items():
        (DOCS / file).write_text(generate())
