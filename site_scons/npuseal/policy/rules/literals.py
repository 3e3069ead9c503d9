"""Text that must not be in a binary, or in its source."""

import contextlib
import re
from collections.abc import Iterator

from npuseal.policy.cpp import mentions
from npuseal.policy.report import Finding, NotApplicableError, UndecidedError
from npuseal.policy.rule import LaterList, Rule, Subject, matches


class ForbiddenStrings(Rule):
    id = "forbidden-strings"
    proves = "None of the forbidden strings is in what the loader maps, the graph's constants and `allowed` apart."
    cannot_see = "A string put together at run time; `paths` covers where it could be used."
    fix = "Remove the literal."

    forbidden: tuple[str, ...]
    allowed: LaterList = ()  # whole strings

    def check(self, subject: Subject) -> Iterator[Finding]:
        elf, weights = subject.elf, _weights(subject)
        for segment in elf.segments_of("PT_LOAD"):
            whole = range(segment.address, segment.address + segment.file_size)
            parts = [range(whole.start, weights.start), range(weights.stop, whole.stop)]
            for part in parts if weights and weights.start in whole else [whole]:
                data = elf.data[segment.offset + part.start - whole.start :][: len(part)]
                for text in filter(None, self.forbidden):
                    matched = re.finditer(re.escape(text.encode()) + rb"[ -~]{0,60}", data)
                    if found := next((each for each in matched if each[0].decode() not in self.allowed), None):
                        message = f"it holds the text {found[0].decode()!r}"
                        yield Finding(message=message, address=part.start + found.start())


def _weights(subject: Subject) -> range:
    """Weights can spell anything by chance. The `constants` rule compares them with the plan's."""
    with contextlib.suppress(UndecidedError):
        if subject.sealed_plan or (subject.graph and not subject.sealed_tables and not subject.graph.lacks_weights):
            address, weights = subject.tables.weights
            return range(address, address + min(len(weights), len(subject.plan.weights)))
    return range(0)


class SourceRule(Rule):
    id = "source"
    proves = "The C++ given with `--source` has no forbidden call and no forbidden literal. Comments do not count."
    cannot_see = "Included files, macros that build names, and whether the binary came from this source."
    fix = "Remove the call or the literal."

    calls: tuple[str, ...] = ()
    literals: tuple[str, ...] = ()

    def check(self, subject: Subject) -> Iterator[Finding]:
        if not subject.sources:
            raise NotApplicableError("no source was given")
        for file, text in subject.sources:
            for mention in mentions(text):
                if mention.kind == "call" and matches(mention.text, self.calls):
                    yield Finding(message=f"it calls {mention.text}", file=file, line=mention.line)
                if mention.kind == "literal" and any(literal in mention.text for literal in self.literals):
                    yield Finding(message=f"it has the literal {mention.text[:80]!r}", file=file, line=mention.line)
