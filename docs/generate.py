"""./run python docs/generate.py: write the pages and tables that come from definitions in the code."""

import inspect
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import npuseal
from npuseal.findings import FINDINGS
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import Operation
from npuseal.policy.rules import RULES
from npuseal.project import Project

DOCS = Path(__file__).resolve().parent
MARK = "<!-- This table is written by docs/generate.py. -->\n\n"


def table(columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:], ""])


def page(title: str, *parts: str) -> str:
    return "\n\n".join([f"# {title}", "<!-- Written by docs/generate.py. -->", *map(str.strip, parts)]) + "\n"


def with_table(file: str, columns: list[str], rows: Iterable[list[str]]) -> str:
    """A page that is written by hand, but for the table after its mark."""
    before, rest = (DOCS / file).read_text().split(MARK)
    return before + MARK + table(columns, rows) + re.sub(r"\A(\|.*\n)*", "", rest)


def names(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def findings() -> str:
    rows = ([f"`{name}`", each.meaning, each.advice.removesuffix(".")] for name, each in FINDINGS.items())
    return with_table("checks.md", ["Finding", "Means", "Advice"], rows)


def rules() -> str:
    project = Project(DOCS.parent)
    used = {name: {rule.id for rule in project.policy(name).rules} for name in project.policies()}

    def policies_with(rule: str) -> str:
        """Without those that only inherit it."""
        found = [name for name in used if rule in used[name]]
        return ", ".join(
            name
            for name in found
            if not any(base.stem in found and base.stem != name for base in project.policy_files(name))
        )

    rows = (
        [
            f"`{rule.id}`",
            rule.proves,
            rule.cannot_see,
            names(rule.model_fields),
            policies_with(rule.id),
        ]
        for rule in RULES.values()
    )
    return with_table("policy.md", ["Rule", "Proves", "Cannot see", "Values", "In"], rows)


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
Names, attributes and axis order are ONNX's. A node's inputs and output have one type, unless its row says otherwise.
A bias is `int32`, with the input's scale times the weights'; for `float16` it is `float32`.
npuseal goes round [the vendor's known faults](../site_scons/npuseal/backend/faults.py), and you can
[add an operation](architecture.md#adding-an-operation)."""
    return page("Operations", introduction, table(["Operation", "Inputs", "Attributes", "Notes"], rows))


def public_api() -> Iterator[tuple[str, object]]:
    """Every public module, class, function, method and property, by the name that a user writes."""
    for name in npuseal.__all__:
        yield from with_members(name, getattr(npuseal, name))


def with_members(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    if inspect.isfunction(value) or isinstance(value, property | cached_property):
        yield name, value
    elif inspect.isclass(value):
        yield name, value
        for key, member in vars(value).items():
            if key == "__call__" or not key.startswith("_"):
                yield from with_members(f"{name}.{key}", member)
    elif inspect.ismodule(value):
        yield name, value
        for key, member in vars(value).items():
            is_its_own = getattr(member, "__module__", None) == value.__name__
            if is_its_own and not key.startswith("_") and key not in npuseal.__all__:
                yield from with_members(f"{name}.{key}", member)


def section(docstring: str, title: str) -> dict[str, str]:
    """The `name: text` entries under a docstring's heading, such as Args."""
    found = re.search(rf"^{title}:\n((?: .*\n?)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", found[1] if found else "", re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def call(name: str, value: object) -> str:
    """A signature without its types, which `help` shows. Only empty defaults and strings are spelt out."""
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if not callable(value) or is_error or value is npuseal.Device:
        return name
    if hasattr(value, "model_fields"):  # pydantic gives a model its signature only once it has been used
        return f"{name}(*, {', '.join(value.model_fields)})"
    parameters = []
    for each in inspect.signature(value).parameters.values():
        is_shown = each.default in (each.empty, None, 0, (), b"") or isinstance(each.default, str)
        if each.name not in {"self", "cls"}:
            parameters.append(each.replace(annotation=each.empty, default=each.default if is_shown else ...))
    return name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=…")


def python() -> str:
    """A row for each name in `__all__`. What each member does is left to `help`."""
    api, rows = dict(public_api()), []
    for name in npuseal.__all__:
        if name in api:
            members = [call(key.removeprefix(f"{name}."), api[key]) for key in api if key.startswith(f"{name}.")]
            summary = inspect.cleandoc(api[name].__doc__ or "").partition("\n")[0]
            rows.append([f"`{call(name, api[name])}`", summary, names(members)])
    introduction = """\
A program imports the names below from `npuseal` itself. They are its `__all__`, and each is loaded on first use.
`help(npuseal.Project)` prints the full docstrings, with each argument, result and error. The package is typed, and
`Array` is its name for any NumPy array. npuseal's own errors are subclasses of `NpusealError`; nothing here exits.

[Applications](applications.md#on-the-host) has examples of `runtime.open` and of `npuseal.onnx.session`.
[simulate.py](../examples/c/simulate.py) runs a program of its own on the virtual device."""
    return page("Python API", introduction, table(["Name", "Summary", "Members"], rows))


PAGES = {
    "checks.md": findings,
    "policy.md": rules,
    "operations.md": operations,
    "python.md": python,
}

if __name__ == "__main__":
    for file, generate in PAGES.items():
        (DOCS / file).write_text(generate())
