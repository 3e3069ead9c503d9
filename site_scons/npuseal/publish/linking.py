"""Would a program load in this image? Resolve it as glibc's loader would, against the image's own files."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npuseal.errors import InputError
from npuseal.images.tree import Tree
from npuseal.policy.code.listing import R_JUMP_SLOT
from npuseal.policy.elf import Elf, Symbol, parse_elf
from npuseal.policy.rules.hardening import binds_now

MAX_LISTED = 8
DEFAULT_LOADER = "/lib/ld-linux-aarch64.so.1"
CACHE = "/etc/ld.so.cache"
# The loader's default folders are compiled into it, and differ between distributions.
BUILT_IN_FOLDER = re.compile(rb"(?<=\0)(?:/usr)?/lib[\w/-]*/(?=\0)")


@dataclass(frozen=True)
class Loaded:
    path: str
    elf: Elf
    needed_by: "Loaded | None" = None

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def rpath(self) -> list[str]:
        """With those that it inherits. A RUNPATH cancels the same file's RPATH."""
        own = [] if self.elf.runpaths else self._folders(self.elf.search_paths)
        return own + (self.needed_by.rpath if self.needed_by else [])

    @property
    def runpath(self) -> list[str]:
        return self._folders(self.elf.runpaths)

    def _folders(self, lists: list[str]) -> list[str]:
        origin = posixpath.dirname(self.path)
        return [re.sub(r"\$\{?ORIGIN\}?", lambda _: origin, folder) for each in lists for folder in each.split(":")]


class _UnusableError(Exception):
    """The loader gives up on a library. The text completes "needs NAME, which"."""


class Linkage:
    """What the loader makes of the program or library at `path`, with `library_path` as its LD_LIBRARY_PATH.

    Attributes:
        libraries: What it loads, by the name that was asked for.
        problems: Everything that stops it from loading.
        not_checked: What could stop it, and cannot be told from the image.

    """

    def __init__(self, tree: Tree, path: str, library_path: Sequence[str] = ()) -> None:
        self.tree, self.library_path = tree, library_path
        self.program = Loaded(tree.resolve(path), parse_elf(tree.read_if_file(path) or b"", path))
        self.libraries: dict[str, Loaded] = {}
        self.problems: list[str] = []
        self.not_checked: list[str] = []
        self.is_complete = True  # every library was found
        self._configured = list(_configured_folders(tree, "/etc/ld.so.conf", set()))
        self._built_in = ["/lib", "/usr/lib"]
        self._load_interpreter(self.program.elf.interpreter or DEFAULT_LOADER)
        objects = self._load_libraries()
        for each in objects:
            self._check_versions(each)
        if self.is_complete:  # otherwise every symbol of the missing library would be listed too
            self._check_symbols(objects)

    def find(self, name: str) -> Loaded | None:
        """The library that the program would get, if it asked for this one too."""
        try:
            return self._search(name, self.program)
        except _UnusableError:
            return None

    def _load_interpreter(self, path: str) -> None:
        try:
            loader = self._search(path, self.program)
        except _UnusableError as reason:
            self.problems.append(f"the loader {path} {reason}")
            self.is_complete = False
            self._built_in += ["/lib64", "/usr/lib64"]  # a guess, so that its other problems are reported too
        else:
            self.libraries[loader.elf.soname or path] = loader
            self._built_in = [each.decode() for each in BUILT_IN_FOLDER.findall(loader.elf.data)] or self._built_in

    def _load_libraries(self) -> list[Loaded]:
        objects = [self.program]
        for each in objects:
            for name in each.elf.needed:
                known = (library for library in self.libraries.values() if library.elf.soname == name)
                if library := self.libraries.get(name) or next(known, None):
                    self.libraries[name] = library
                    continue
                try:
                    self.libraries[name] = self._search(name, each)
                    objects.append(self.libraries[name])
                except _UnusableError as reason:
                    self.problems.append(f"{each.name} needs {name}, which {reason}")
                    self.is_complete = False
        return objects

    def _search(self, name: str, needed_by: Loaded) -> Loaded:
        """A library for another CPU is passed over, but any other unusable file ends the search."""
        first = [*([] if needed_by.runpath else needed_by.rpath), *self.library_path, *needed_by.runpath]
        passed_over = ""
        for folder in [""] if "/" in name else [*first, *self._configured, *self._built_in]:
            if (data := self.tree.read_if_file(path := posixpath.join(folder, name))) is None:
                continue
            needs_cache = folder in self._configured and not self._is_among(folder, [*first, *self._built_in])
            try:
                elf = parse_elf(data, path)
            except InputError:
                if needs_cache:  # ldconfig leaves it out
                    continue
                raise _UnusableError(f"cannot be loaded: {path} is not a valid ELF file") from None
            if elf.machine == self.program.elf.machine:
                if needs_cache and path.encode() not in (self.tree.read_if_file(CACHE) or b""):
                    self.not_checked.append(f"whether ldconfig will be run: {CACHE} does not list {path}")
                return Loaded(path, elf, needed_by)
            if elf.machine.startswith("big-endian"):
                raise _UnusableError(f"cannot be loaded: {path} is for {elf.machine}")
            passed_over = passed_over or f"; {path} is for {elf.machine}"
        raise _UnusableError(f"is missing{passed_over}")

    def _is_among(self, folder: str, folders: list[str]) -> bool:
        return self.tree.resolve(folder) in map(self.tree.resolve, folders)

    def _check_versions(self, user: Loaded) -> None:
        """A library that defines no versions draws only a warning."""
        for name, needs in user.elf.version_needs.items():
            library = self.libraries.get(name)
            if library and library.elf.version_definitions:
                lacking = [need for need in needs if need not in library.elf.version_definitions]
                self.problems += [f"{user.name} needs {need}, which {name} lacks" for need in lacking]
            elif library and "VERSYM" not in library.elf.tags:  # some builds of glibc fail an assertion
                self.not_checked.append(f"whether this loader accepts {library.path}, which has no table of versions")

    def _check_symbols(self, objects: list[Loaded]) -> None:
        versions: dict[str, set[str]] = {}
        for each in (self.program, *self.libraries.values()):
            for symbol in each.elf.symbols:
                if symbol.is_defined:
                    versions.setdefault(symbol.name, set()).add(symbol.version)

        def is_missing(symbol: Symbol) -> bool:
            offered = versions.get(symbol.name, set())
            is_offered = offered & {symbol.version, ""} if symbol.version else offered
            return bool(symbol.name) and not (symbol.is_defined or symbol.is_weak or is_offered)

        for each in objects:
            elf, is_lazy = each.elf, not binds_now(each.elf)
            unbound = [(r, elf.symbols[r.symbol]) for r in elf.relocations if r.symbol]
            unbound = [(relocation, symbol) for relocation, symbol in unbound if is_missing(symbol)]
            at_start = {symbol for relocation, symbol in unbound if not (is_lazy and relocation.type == R_JUMP_SLOT)}
            if at_start:
                self.problems.append(f"{each.name} needs symbols that nothing defines: {_listed(at_start)}")
            if when_called := {symbol for _, symbol in unbound} - at_start:
                self.not_checked.append(
                    f"whether {each.name} ever calls these, which nothing defines: {_listed(when_called)}"
                )


def _listed(symbols: set[Symbol]) -> str:
    names = sorted(f"{symbol.name}@{symbol.version}".rstrip("@") for symbol in symbols)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def _configured_folders(tree: Tree, file: str, seen: set[str]) -> Iterator[str]:
    seen.add(file)
    for line in (tree.read_if_file(file) or b"").decode(errors="replace").splitlines():
        match line.partition("#")[0].split():
            case ["include", pattern]:
                folder, wanted = posixpath.split(posixpath.join(posixpath.dirname(file), pattern))
                entry = tree.find(folder := tree.resolve(folder))
                names = tree.names(folder) if entry and entry.kind == "folder" else []
                for included in (posixpath.join(folder, name) for name in sorted(fnmatch.filter(names, wanted))):
                    yield from _configured_folders(tree, included, seen) if included not in seen else ()
            case [folder]:
                yield folder
