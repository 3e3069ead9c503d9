"""Which of a package's libraries each component needs, and which of them make up the path from a graph to an NBG."""

import bisect
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field, StringConstraints

from npuseal.errors import InputError
from npuseal.schema import Model
from npuseal.sdk.components import MAX_NEEDED, reads_profile
from npuseal.sdk.inventory import HEADERS, Component

# glibc and GCC's runtime. The sandbox brings its own.
SYSTEM = re.compile(r"lib(c|m|dl|pthread|rt|stdc\+\+|gcc_s)\.so\.\d+|ld-linux[\w-]*\.so\.\d+")
FILE_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,200}$"
LibraryName = Annotated[str, StringConstraints(pattern=FILE_NAME)]


class GraphPath(Model):
    head: str
    libraries: dict[LibraryName, str] = Field(default={})  # paths, by the names that the loader asks for
    missing: tuple[str, ...] = ()

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([self.head, *self.libraries.values()]))


def nearest(paths: Sequence[str], neighbour: str, name: str) -> str | None:
    """Of sorted paths, the one that begins most like `name` in the folder of `neighbour`."""
    ideal = "".join(neighbour.rpartition("/")[:2]) + name
    at = bisect.bisect(paths, ideal)
    return max(paths[max(at - 1, 0) : at + 1], key=lambda path: len(os.path.commonprefix([path, ideal])), default=None)  # noqa: RUF071


class Linker:
    """A package is no installed system, so a library is found by its file's name or its soname, wherever it lies."""

    def __init__(self, components: Mapping[str, Component]) -> None:
        self.components = components
        self._offers: dict[tuple[str, str], list[str]] = {}
        for path, component in sorted(components.items()):
            for name in {path.rpartition("/")[2], component.soname}:
                if re.fullmatch(FILE_NAME, name):
                    self._offers.setdefault((component.machine, name), []).append(path)

    def closure(self, head: str) -> GraphPath:
        libraries: dict[str, str] = {}
        missing, waiting = set(), [head]
        for path in waiting:
            for name in self.components[path].needed:
                if name not in libraries and not SYSTEM.fullmatch(name):
                    found = nearest(self._offers.get((self.components[path].machine, name), []), path, name)
                    if found and len(libraries) < MAX_NEEDED:
                        libraries[name] = found
                        waiting.append(found)
                    else:
                        missing.add(name)
        return GraphPath(head=head, libraries=dict(sorted(libraries.items())), missing=tuple(sorted(missing)))

    def linked(self) -> dict[str, Component]:
        closures = map(self.closure, sorted(self.components))
        return {
            each.head: self.components[each.head].model_copy(
                update={"closure": tuple(each.libraries), "missing": each.missing}
            )
            for each in closures
        }

    def graph_path(self, chosen: str = "") -> GraphPath | None:
        """The one that the review chose, or else the most promising."""
        heads = sorted(path for path, component in self.components.items() if component.role in HEADERS)
        if chosen and chosen not in heads:
            raise InputError(
                f"the contract's compiler: expected a TIM-VX, ovxlib or OpenVX library, found {chosen!r}",
                f"The package has: {', '.join(heads[:10]) or 'none'}.",
            )
        return min(map(self.closure, [chosen] if chosen else heads), key=self._drawbacks, default=None)

    def _drawbacks(self, path: GraphPath) -> tuple[bool, bool, int, int, int]:
        head = self.components[path.head]
        return (
            head.machine != "x86-64",
            not any(reads_profile(self.components[each]) for each in path.paths),
            list(HEADERS).index(head.role),
            len(path.missing),
            len({each.rpartition("/")[0] for each in path.paths}),
        )
