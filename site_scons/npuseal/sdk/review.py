"""What a person has reviewed of one package, with checksums so that no other can take its place.

Users give this file as `--contract`, so messages call it the contract.
"""

import datetime as dt
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from npuseal.schema import Bytes, Model, Sha256, validate
from npuseal.text import format_toml, load_toml

INTO = "//"  # between an archive's path and a member's name; no sound name holds it
Count = Annotated[int, Field(ge=0, strict=True)]


def inside(archive: str, name: str) -> str:
    return f"{archive}{INTO}{name}" if archive else name


def enclosing(path: str) -> Iterator[str]:
    """The archives around a file, from the innermost, without the package itself."""
    while path := path.rpartition(INTO)[0]:
        yield path


class Checksum(Model):
    size: Count
    sha256: Sha256

    def describe(self) -> str:
        return f"{self.size:,} bytes with SHA-256 {self.sha256}"


class PackageSource(Model):
    """As the user gave it: none of this can be checked."""

    location: str = ""
    date: dt.date | None = None
    http: dict[str, str] = Field(default={})


class Interface(Model):
    """How the compiler behaves, in the words of whoever read its documents."""

    input: str = ""
    output: str = ""
    errors: str = ""
    partial_output: str = ""


class CodeRange(Model):
    file: str
    offset: Count
    length: Annotated[int, Field(ge=1, strict=True)]
    sha256: Sha256
    calls: tuple[Count, ...] = ()  # offsets of x86-64 relative calls into it


class PackageReview(Model):
    format: Literal[1] = 1
    compiler: str = ""  # the library at the head of the graph path
    licence: str = ""
    unread: tuple[str, ...] = ()  # files in a format that cannot be read, which the reviewer lets pass
    package: Checksum
    source: PackageSource = PackageSource()
    interface: Interface = Interface()
    files: dict[str, Checksum] = Field(default={})
    code: tuple[CodeRange, ...] = ()


def parse_review(data: Bytes, source: str) -> PackageReview:
    return validate(PackageReview, load_toml(data, source), source)


def format_review(review: PackageReview) -> str:
    """As TOML, for a person to complete."""
    fields = review.model_dump(mode="json", exclude_none=True)
    if not review.code:
        del fields["code"]  # after `code = []`, no [[code]] table could be added
    return (
        "# These pins say only what the package held. Check them against the vendor's, read the licence,\n"
        "# and fill in [source] and [interface].\n"
    ) + format_toml(fields)
