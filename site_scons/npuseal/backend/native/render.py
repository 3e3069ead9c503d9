"""Jinja for C++. Templates only lay out text; values are computed in Python."""

import functools
from pathlib import Path

import jinja2


def c_string(text: str) -> str:
    """A literal in which no character of the text can mean anything to the compiler."""
    plain = b" ,.:_-[]{}()"
    return '"' + "".join(chr(c) if bytes([c]).isalnum() or c in plain else f"\\{c:03o}" for c in text.encode()) + '"'


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        autoescape=False,  # noqa: S701 - this is C++; see c_string
    )
    environment.filters.update(c_string=c_string)
    environment.tests["nested_in"] = lambda kind, owner: kind.startswith(f"{owner}::")
    return environment


def render(template: Path, **values: object) -> bytes:
    return _environment(template.parent).get_template(template.name).render(values).encode()
