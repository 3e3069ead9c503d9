"""Text that must not be in a binary."""

import re
from collections.abc import Iterator

from npuseal.policy.report import Finding
from npuseal.policy.rule import Rule, Subject


class ForbiddenStrings(Rule):
    id = "forbidden-strings"
    proves = "None of the forbidden strings is in what the loader maps, the graph's own weights apart."
    cannot_see = "A string put together at run time; `paths` covers where it could be used."
    fix = "Remove the literal."

    forbidden: tuple[str, ...]

    def check(self, subject: Subject) -> Iterator[Finding]:
        elf = subject.elf
        for segment in elf.segments_of("PT_LOAD"):
            data = elf.data[segment.offset : segment.offset + segment.file_size]
            for text in filter(None, self.forbidden):
                if found := re.search(re.escape(text.encode()) + rb"[ -~]{0,60}", data):
                    address = segment.address + found.start()
                    yield Finding(message=f"it holds the text {found[0].decode()!r}", address=address)
