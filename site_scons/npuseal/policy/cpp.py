"""Just enough of a C++ lexer to tell calls and string literals from comments."""

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

TOKEN = re.compile(
    r"""
    (?P<skip> \s+ | //[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?:u8|[uUL])? R"(?P<delimiter>[^\s()\\]{0,16})\( (?P<raw>.*?) (?:\)(?P=delimiter)"|\Z)
    | (?:u8|[uUL])? "(?P<string>(?:[^"\\\n]|\\.)*)"?
    | (?P<name>[A-Za-z_]\w*)
    | \d[\w']* | '(?:[^'\\\n]|\\.){0,10}' | .
    """,
    re.VERBOSE | re.DOTALL,
)
ESCAPE = re.compile(r"\\(?:([0-7]{1,3})|(x[0-9a-fA-F]+|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))")
CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
SPLICE = re.compile(r"\\[ \t]*\r?\n")


class Mention(NamedTuple):
    kind: str  # "call" or "literal"
    text: str
    line: int


def mentions(source: str) -> Iterator[Mention]:
    """Each name that a parenthesis follows, and each literal, with adjacent ones joined."""
    pieces = SPLICE.split(source)  # a spliced line can continue a comment, or a name
    text, line_ends, start = "".join(pieces), [], 0
    for piece in pieces:
        line_ends += [start + found.start() + 1 for found in re.finditer("\n", piece)]
        line_ends.append(start := start + len(piece))
    name: Mention | None = None
    literal: list[str] = []
    first_line = 0
    for token in TOKEN.finditer(text):
        if token["skip"] is not None:
            continue
        line = bisect.bisect_right(line_ends, token.start()) + 1
        if token["raw"] is not None or token["string"] is not None:
            first_line = first_line if literal else line
            literal.append(token["raw"] or ESCAPE.sub(_unescape, token["string"] or ""))
        elif literal:
            yield Mention("literal", "".join(literal), first_line)
            literal = []
        if token[0] == "(" and name:
            yield name
        if token[0] != ")":  # (ioctl)(fd) is a call too
            name = Mention("call", token["name"], line) if token["name"] else None
    if literal:
        yield Mention("literal", "".join(literal), first_line)


def _unescape(escape: re.Match[str]) -> str:
    if escape[3]:
        return CONTROLS.get(escape[3], escape[3])
    return chr(min(int(escape[1], 8) if escape[1] else int(escape[2][1:], 16), 0x10FFFF))
