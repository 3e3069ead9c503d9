"""Render a graph's template in Jinja's sandbox, remembering which template line made each line."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.sandbox import ImmutableSandboxedEnvironment

from npuseal.errors import InputError
from npuseal.text import decode_text

MAX_RENDERED = 8 << 20
MARK = re.compile("\ue000(.*?)\ue001")  # private-use characters around "file:line"
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

Reader = Callable[[str], bytes]


@dataclass(frozen=True)
class Rendered:
    text: str
    origins: list[str]  # "file:line" for each line of the text
    parameters: dict[str, Any]  # those that the template asked for, with the values that it got

    def origin(self, line: int) -> str:
        return self.origins[min(line, len(self.origins) - 1)]


class _MarkLines(Extension):
    """Ends every line of literal text with its own position, which survives loops and macros."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        after_value = False
        for token in stream:
            if token.type == "data":
                *lines, rest = token.value.split("\n")
                marked = (
                    f"{line}\ue000{stream.filename}:{token.lineno + number}\ue001"
                    if line.strip() or (after_value and number == 0)
                    else line
                    for number, line in enumerate(lines)
                )
                yield Token(token.lineno, "data", "\n".join([*marked, rest]))
            else:
                yield token
            after_value = token.type == "variable_end"


def render(read: Reader, folder: str, name: str, given: Mapping[str, str]) -> Rendered:
    """`read` gives the files of the graph's folder, which messages call `folder`. Call it within a budget."""
    parameters: dict[str, Any] = {}

    def param(key: str, default: object) -> object:
        parameters[key] = _convert(key, given[key], default) if key in given else default
        return parameters[key]

    def load(template: str) -> tuple[str, str, None]:
        source = f"{folder}/{template}"
        return decode_text(read(template), source).removesuffix("\n") + "\n", source, None

    environment = ImmutableSandboxedEnvironment(
        loader=jinja2.FunctionLoader(load),
        undefined=jinja2.StrictUndefined,
        extensions=[_MarkLines],
        keep_trailing_newline=True,
    )
    environment.globals.update(param=param, range=range)
    del environment.globals["lipsum"], environment.filters["random"]  # one source, one graph
    chunks, size = [], 0
    try:
        for chunk in environment.get_template(name).generate():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_RENDERED:
                hint = "Keep large constants in .npy files."
                raise InputError(f"{folder}/{name}: renders to over {MAX_RENDERED:,} characters", hint)  # noqa: TRY301
    except (InputError, MemoryError):
        raise
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.message}") from None
    except Exception as error:  # noqa: BLE001 - a template's expressions can raise anything
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(f"{folder}/")]
        where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else f"{folder}/{name}"
        raise InputError(f"{where}: {error}") from None

    text = "".join(chunks)
    origins = [f"{folder}/{name}:1"]
    for line in text.split("\n"):
        origins.append(mark[1] if (mark := MARK.search(line)) else origins[-1])
    return Rendered(MARK.sub("", text), origins[1:], parameters)


def _convert(key: str, text: str, default: object) -> object:
    """A parameter takes the type of its default."""
    try:
        if isinstance(default, bool):
            return BOOLEANS[text.lower()]
        if isinstance(default, int | float):
            return type(default)(text)
    except (KeyError, ValueError):
        pass
    else:
        if isinstance(default, str) and re.fullmatch(r"[\w.+/-]*", text):
            return text
    kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "one word"}
    expected = kinds.get(type(default), "no value, as only numbers, words and booleans can be set")
    raise ValueError(f"param.{key}: expected {expected}, found {text!r}")
