"""Which names and links an archive may hold."""

import re

from npuseal.sdk.stream import UnsoundError

MAX_MEMBERS = 250_000  # of one archive
MAX_NAME_BYTES = 4096
MAX_NAMES_BYTES = 32 << 20  # of one archive
MAX_HOPS = 40
FAULTS = {
    "is absolute": re.compile(r"^/"),
    "has a drive letter": re.compile(r"^[A-Za-z]:"),
    "has a backslash": re.compile(r"\\"),
    "has a NUL": re.compile(r"\0"),
    "has repeated separators": re.compile(r"//"),
    "has a `.` or `..` part": re.compile(r"(^|/)\.\.?(/|\Z)"),
    "is empty, or ends in a separator": re.compile(r"(^|/)\Z"),
    "is not UTF-8": re.compile("[\ud800-\udfff]"),
}


class Names:
    """Those of one archive, whose own path is `archive`."""

    def __init__(self, archive: str) -> None:
        self.archive = archive
        self.seen: set[str] = set()
        self.links: dict[str, str] = {}
        self._bytes = 0

    def check(self, name: str) -> None:
        self._count(name)
        for fault, pattern in FAULTS.items():
            if pattern.search(name):
                raise UnsoundError(self.archive, f"the name {name!r:.200} {fault}")

    def add(self, name: str, link: str | None = None) -> None:
        self.check(name)
        if name in self.seen:
            raise UnsoundError(self.archive, f"the name {name!r:.200} appears twice")
        self.seen.add(name)
        if len(self.seen) > MAX_MEMBERS:
            raise UnsoundError(self.archive, f"it has over {MAX_MEMBERS:,} members")
        if link is not None:
            self._count(link)
            self.links[name] = link

    def check_links(self) -> str | None:
        """Returns an absolute link, if there is one: whether it escapes depends on whether this is an image's layer."""
        for name in self.links:
            self.resolve(name)
        for name in sorted(self.seen) if self.links else ():
            parents = (name[: slash.start()] for slash in re.finditer("/", name))
            if link := next((parent for parent in parents if parent in self.links), None):
                raise UnsoundError(self.archive, f"{name!r:.200} would be written through the link {link!r:.200}")
        return next((name for name, target in self.links.items() if target.startswith("/")), None)

    def resolve(self, name: str) -> str:
        """Follow links as the kernel would, since two that are harmless alone can escape together."""
        place: list[str] = []
        ahead, hops = name.split("/")[::-1], 0
        while ahead and hops <= MAX_HOPS:  # a loop leads nowhere, so not outside
            part = ahead.pop()
            if part == "..":
                if not place:
                    raise UnsoundError(self.archive, f"the link {name!r:.200} leads out of the archive")
                place.pop()
            elif part not in {"", "."}:
                if (target := self.links.get("/".join([*place, part]))) is None:
                    place.append(part)
                else:
                    place = [] if target.startswith("/") else place
                    ahead += target.split("/")[::-1]
                    hops += 1
        return "/".join(place)

    def _count(self, text: str) -> None:
        self._bytes += len(text)
        if len(text) > MAX_NAME_BYTES or self._bytes > MAX_NAMES_BYTES:
            limits = f"{MAX_NAME_BYTES:,} characters each, or {MAX_NAMES_BYTES:,} together"
            raise UnsoundError(self.archive, f"its names are over the limit of {limits}")
