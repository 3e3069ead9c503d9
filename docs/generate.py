"""./run python docs/generate.py: write the pages that come from definitions in the code."""

from collections.abc import Iterable
from pathlib import Path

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


PAGES = {"rules.md": rules}

if __name__ == "__main__":
    for file, generate in PAGES.items():
        (DOCS / file).write_text(generate())
