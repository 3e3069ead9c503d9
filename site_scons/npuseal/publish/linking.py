"""Would a program load in this image? Resolve it as glibc's loader would, against the image's own files."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence

from npuseal.errors import InputError
from npuseal.images.tree import Tree
from npuseal.policy.elf import Elf, Symbol, parse_elf

MAX_LISTED = 8
# The loader's default folders are compiled into it, and differ between distributions.
BUILT_IN_FOLDER = re.compile(rb"(?<=\0)(?:/usr)?/lib[\w/-]*/(?=\0)")


def link_problems(tree: Tree, path: str, library_path: Sequence[str] = ()) -> list[str]:
    """Everything that is missing for the program or library at `path`, or for anything that it needs."""
    return list(dict.fromkeys(_Loader(tree, path, library_path).problems()))


class _Loader:
    def __init__(self, tree: Tree, path: str, library_path: Sequence[str]) -> None:
        self.tree, self.path = tree, path
        self.program = parse_elf(tree.read_if_file(path) or b"", path)
        self.loaded = {path: self.program}
        self.rejected: dict[str, str] = {}
        interpreter = self.program.interpreter or "/lib/ld-linux-aarch64.so.1"
        self.interpreter = interpreter, self.open(interpreter)
        built_in = BUILT_IN_FOLDER.findall(self.interpreter[1].data) if self.interpreter[1] else []
        configured = self.configured("/etc/ld.so.conf", set())
        self.folders = [*library_path, *configured, *([each.decode() for each in built_in] or ["/lib", "/usr/lib"])]

    def problems(self) -> Iterator[str]:
        name, interpreter = self.interpreter
        if interpreter is None:
            yield f"the loader {name} is {self.rejected.get(name, 'missing')}"
            return
        self.loaded[interpreter.soname or name] = interpreter
        waiting, complete = [(self.path, self.program)], True
        for path, elf in waiting:
            for needed in elf.needed:
                if needed not in self.loaded:
                    if found := self.search(needed, path, elf):
                        self.loaded[needed] = found[1]
                        waiting.append(found)
                    else:
                        complete = False
                        wrong = [f"; {at} is {why}" for at, why in self.rejected.items() if at.endswith(f"/{needed}")]
                        yield f"{posixpath.basename(path)} needs {needed}, which is missing{''.join(wrong[:1])}"
        if complete:  # otherwise every symbol of the missing library would be listed too
            yield from self.symbol_problems(waiting)

    def symbol_problems(self, objects: list[tuple[str, Elf]]) -> Iterator[str]:
        versions: dict[str, set[str]] = {}
        for elf in self.loaded.values():
            for symbol in elf.symbols:
                if symbol.is_defined:
                    versions.setdefault(symbol.name, set()).add(symbol.version)

        def is_offered(symbol: Symbol) -> bool:
            offered = versions.get(symbol.name, set())
            return bool(offered & {symbol.version, ""} if symbol.version else offered)

        for path, elf in objects:
            name = posixpath.basename(path)
            for library, needs in elf.version_needs.items():
                defined = self.loaded[library].version_definitions if library in self.loaded else []
                yield from (f"{name} needs {need}, which {library} lacks" for need in needs if need not in defined)
            missing = [f"{s.name}@{s.version}".rstrip("@") for s in elf.imports if not s.is_weak and not is_offered(s)]
            if missing:
                more = f" and {len(missing) - MAX_LISTED} more" * (len(missing) > MAX_LISTED)
                yield f"{name} needs symbols that nothing defines: {', '.join(missing[:MAX_LISTED])}{more}"

    def search(self, name: str, needed_by: str, elf: Elf) -> tuple[str, Elf] | None:
        origin = posixpath.dirname(self.tree.resolve(needed_by))
        own = [re.sub(r"\$\{?ORIGIN\}?", lambda _: origin, f) for paths in elf.search_paths for f in paths.split(":")]
        for folder in [*own, *self.folders]:
            if library := self.open(path := posixpath.join(folder, name)):
                return path, library
        return None

    def open(self, path: str) -> Elf | None:
        if (data := self.tree.read_if_file(path)) is None:
            return None
        try:
            elf = parse_elf(data, path)
        except InputError:
            self.rejected[path] = "not a valid ELF file"
            return None
        if elf.machine != self.program.machine:
            self.rejected[path] = f"for {elf.machine}"
            return None
        return elf

    def configured(self, file: str, seen: set[str]) -> Iterator[str]:
        seen.add(file)
        for line in (self.tree.read_if_file(file) or b"").decode(errors="replace").splitlines():
            match line.partition("#")[0].split():
                case ["include", pattern]:
                    folder, wanted = posixpath.split(posixpath.join(posixpath.dirname(file), pattern))
                    entry = self.tree.find(folder := self.tree.resolve(folder))
                    names = self.tree.names(folder) if entry and entry.kind == "folder" else []
                    for included in (posixpath.join(folder, name) for name in sorted(fnmatch.filter(names, wanted))):
                        yield from self.configured(included, seen) if included not in seen else ()
                case [folder]:
                    yield folder
