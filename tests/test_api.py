"""The public Python API: what it holds, its docstrings, and that the examples need nothing else."""

import ast
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest

import npuseal
from projects import REPOSITORY

GENERATE = runpy.run_path(REPOSITORY / "docs/generate.py")
PUBLIC = dict(GENERATE["public_api"]())
section = GENERATE["section"]


def imports_in(path):
    """Each name that a file imports from npuseal, in full."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("npuseal.")]


def test_importing_the_package_imports_none_of_its_modules(project):
    script = "import npuseal, sys; print([name for name in sys.modules if name.startswith('npuseal.')])"
    assert project.run(sys.executable, "-c", script).stdout == "[]\n"


def test_each_name_is_there_on_first_use(project):
    project.run(sys.executable, "-c", "import npuseal; [getattr(npuseal, name) for name in reversed(npuseal.__all__)]")
    assert set(npuseal.__all__) <= set(dir(npuseal))
    assert not hasattr(npuseal, "Projekt")


def test_a_type_checker_sees_the_same_objects():
    seen = {}
    for name in imports_in(Path(npuseal.__file__)):
        module, _, key = name.rpartition(".")
        seen[key] = getattr(__import__(module, fromlist=[key]), key)
    assert seen == {name: getattr(npuseal, name) for name in npuseal.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_says_what_it_takes_gives_and_raises(name):
    value = PUBLIC[name]
    docstring = inspect.cleandoc(value.__doc__ or "")
    assert docstring.partition("\n")[0].endswith(".")  # a dataclass's own docstring is only its signature
    described = section(docstring, "Args") | section(docstring, "Attributes")
    if inspect.isclass(value):
        if hasattr(value, "model_fields"):
            assert set(value.model_fields) & set(value.__annotations__) <= set(described)
        elif "__init__" in vars(value) and value is not npuseal.Device:  # a protocol's is a stub
            assert set(inspect.signature(value).parameters) <= set(described)
    elif inspect.isfunction(value):
        signature = inspect.signature(value)
        parameters = [each for each in signature.parameters if each not in {"self", "cls"}]
        if docstring.startswith("Return ") and "\n" not in docstring:  # one line can say it all
            assert all(f"`{each}`" in docstring for each in parameters)
            return
        assert list(described) == parameters
        assert (signature.return_annotation is not None) == bool(re.search(r"\n(Returns|Yields):\n", docstring))
        assert set(re.findall(r"raise ((?!Field)\w+Error)\(", inspect.getsource(value))) <= set(
            section(docstring, "Raises")
        )


@pytest.mark.parametrize("path", sorted((REPOSITORY / "examples").rglob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_the_public_api(path):
    assert {name.removeprefix("npuseal.") for name in imports_in(path)} <= set(npuseal.__all__)
