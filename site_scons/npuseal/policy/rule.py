"""A rule's kind is a class, and its values come from a policy file."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from npuseal.elf import Elf
from npuseal.graph.model import Graph
from npuseal.policy.report import Finding
from npuseal.schema import Bytes, Model
from npuseal.target import Target


class UndecidedError(Exception):
    """The rule applies, and cannot be shown to hold. That fails."""

    def __init__(self, *findings: Finding | str) -> None:
        super().__init__()
        self.findings = tuple(Finding(message=each) if isinstance(each, str) else each for each in findings)


class NotApplicableError(Exception):
    """There is nothing here that the rule is about."""


@dataclass(frozen=True)
class Subject:
    """A binary, and what it is held against."""

    elf: Elf
    target: Target | None = None
    graph: Graph | None = None
    nbg: Bytes | None = None
    source: str | None = None

    def require_target(self) -> Target:
        if self.target is None:
            raise NotApplicableError("no target was named")
        return self.target

    def imported_names(self) -> list[str]:
        if self.elf.is_static and self.elf.entry:
            raise UndecidedError("it is linked statically, so the C library's code cannot be told from its own")
        return sorted({symbol.name for symbol in self.elf.imports})


class Rule(Model):
    id: ClassVar[str]
    proves: ClassVar[str]
    cannot_see: ClassVar[str]
    fix: ClassVar[str]

    @abstractmethod
    def check(self, subject: Subject) -> Iterator[Finding]:
        """Every breach."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
