"""A rule's kind is a class, and its values come from a policy file."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, ClassVar

from pydantic import Field

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.lowerings import lower
from npuseal.backend.plan import Plan
from npuseal.backend.table import TableFacts
from npuseal.graph.model import Graph
from npuseal.graph.passes import run_passes
from npuseal.policy.code.calls import Code
from npuseal.policy.elf import Elf
from npuseal.policy.report import Finding, NotApplicableError, UndecidedError
from npuseal.policy.tables import Tables
from npuseal.schema import Bytes, Model
from npuseal.targets.target import Abi, Target

# For a value that a released rule has gained. It is left out while it is empty, so stored approvals keep their digest.
LaterList = Annotated[tuple[str, ...], Field(exclude_if=lambda values: not values)]


@dataclass(frozen=True)
class Subject:
    """A binary, and what it is held against. Without a sealed plan and tables, those that a build would make now."""

    elf: Elf
    target: Target | None = None
    graph: Graph | None = None
    nbg: Bytes | None = None
    sources: tuple[tuple[str, str], ...] = ()  # C++ files, by name and text
    sealed_plan: Plan | None = None
    sealed_tables: TableFacts | None = None
    sealed_arithmetic: Arithmetic | None = None

    @property
    def abi(self) -> Abi:
        return self.target.abi if self.target else Abi()

    @cached_property
    def code(self) -> Code:
        return Code(self.elf, self.abi.vtables)

    @cached_property
    def addresses_read(self) -> set[int]:
        return self.code.flow.formed_addresses()

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.elf)

    @cached_property
    def plan(self) -> Plan:
        return self.sealed_plan or lower(run_passes(self.require_graph()), self.target)

    def require_complete_calls(self) -> None:
        if self.code.doubts:
            raise UndecidedError(*self.code.doubts)

    def require_graph(self) -> Graph:
        if self.graph is None:
            raise UndecidedError("no graph was given to compare it with; name one with --graph")
        return self.graph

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

    def fix_for(self, subject: Subject) -> str:  # noqa: ARG002
        """What to do about this binary, which has not passed."""
        return self.fix


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
