"""./run python docs/generate.py: write the pages that come from definitions in the code."""

import inspect
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import npuseal
from npuseal.backend.chip.rules import RULES as ARITHMETIC_RULES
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

Every operation is tested on the simulator. You can [add one](adding-an-operation.md)."""
    return page("Operations", introduction, ["Operation", "Inputs", "Attributes", "Notes"], rows)


def arithmetic_rules() -> str:
    rows = (
        [
            f"`{name}`",
            ", ".join(sorted(each.__name__ for each in rule.ops)),
            " ".join((rule.prepare.__doc__ or "").split()),
        ]
        for name, rule in ARITHMETIC_RULES.items()
    )
    introduction = """\
Each is one way in which [a chip computes](arithmetic.md) a node, and its name begins with its engine. A rule is within
1 code of the ideal result unless its row says otherwise. Two more names occur: `moved`, for a node that only chooses
among its operands' codes, and `unmodelled`, for a node with no rule."""
    return page("Arithmetic rules", introduction, ["Rule", "For", "Computes"], rows)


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
    rows = []
    for name, value in public_api():
        docstring = inspect.cleandoc(value.__doc__ or "")
        shown = f"`{call(name, value)}`" if "." in name else f"**`{call(name, value)}`**"
        rows.append([shown, docstring.partition("\n")[0], names(section(docstring, "Raises"))])
    introduction = """\
A program imports the names below from `npuseal` itself. They are its `__all__`, and each is loaded on first use.
`help(npuseal.Project)` prints the full docstrings, with each argument, result and error. The package is typed, and
`Array` is its name for any NumPy array. npuseal's own errors are subclasses of `NpusealError`; nothing here exits.

```python
import numpy as np
from npuseal import Project, runtime

with runtime.open("dist/erf_mask-sim.tar", mode="strict", project=Project.here()) as erf:
    print(erf(np.full(481, 160, np.uint8))[0])  # 236
```

[Applications](applications.md#on-the-host) explains sessions. [simulate.py](../examples/c/simulate.py) runs a program
of its own on the virtual device. For a whole ONNX model, see [`npuseal.onnx.session`](onnx.md#running-a-model).

## Reference"""
    return page("Python API", introduction, ["Name", "Summary", "Raises"], rows)


PAGES = {"rules.md": rules, "operations.md": operations, "arithmetic-rules.md": arithmetic_rules, "python.md": python}

if __name__ == "__main__":
    for file, generate in PAGES.items():
        (DOCS / file).write_text(generate())
