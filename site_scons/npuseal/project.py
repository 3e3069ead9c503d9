"""Where things are: a project's own graphs, targets and policies, over those that npuseal ships."""

import functools
import hashlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from npuseal import files
from npuseal.errors import InputError, unknown
from npuseal.text import load_toml

if TYPE_CHECKING:
    from npuseal.bundle.verify import Verified
    from npuseal.policy import Policy
    from npuseal.targets.target import Target

logger = logging.getLogger(__name__)

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the defaults inside the package; in a checkout they are its top-level folders.
DEFAULTS = PACKAGE / "defaults" if (PACKAGE / "defaults").is_dir() else PACKAGE.parents[1]
GRAPH_FILE = "graph.yaml.j2"


def home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NPUSEAL_HOME") or cache / "npuseal").expanduser().resolve()


def files_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.is_file())


@functools.cache
def package_files() -> list[Path]:
    defaults = f"{PACKAGE}/defaults/"
    return [path for path in files_under(PACKAGE) if not str(path).startswith(defaults)]


def fingerprint(paths: Iterable[Path]) -> str:
    """A digest of the files' names and contents, the same wherever their folder is."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


@dataclass(frozen=True)
class Project:
    """A folder whose graphs, targets and policies add to those that npuseal ships, or replace them by name.

    Attributes:
        root: The folder, which usually holds an SConstruct.

    """

    root: Path

    @classmethod
    def here(cls) -> "Project":
        """Find the project that the working folder is in.

        Returns:
            The nearest folder, from the working one up, that holds an SConstruct; else the working one.

        """
        start = Path.cwd()
        return cls(next((f for f in (start, *start.parents) if (f / "SConstruct").is_file()), start))

    @classmethod
    def create(cls, folder: Path) -> "Project":
        """Start a project with an SConstruct and graphs/erf_mask, and a .gitignore if it has none.

        Args:
            folder: Where to start it. It is made if need be.

        Returns:
            The new project.

        Raises:
            InputError: The folder already has the SConstruct or the graph, or cannot be written.

        """
        contents = {name: files.read(DEFAULTS / name) for name in ("SConstruct", f"graphs/erf_mask/{GRAPH_FILE}")}
        if existing := [name for name in contents if (folder / name).exists()]:
            raise InputError(f"{folder} already has {' and '.join(existing)}", "Choose another folder.")
        if not (folder / ".gitignore").exists():
            contents[".gitignore"] = b"/build/\n/dist/\n/.sconsign.dblite\n*.key\n"
        for name, content in contents.items():
            files.write(folder / name, content)
        return cls(folder.absolute())

    @property
    def device_records(self) -> Path:
        """Where runs on live devices are recorded: outside build/, which may be deleted at any time."""
        return self.root / "dist" / "device-records"

    def graphs(self) -> dict[str, Path]:
        """List the graphs, without reading them.

        Returns:
            The folder of each, by its name.

        """
        return {path.parent.name: path.parent for path in self._find(f"graphs/*/{GRAPH_FILE}")}

    def targets(self) -> dict[str, Path]:
        """List the targets, without reading them.

        Returns:
            The file of each, by its name.

        """
        return {path.stem: path for path in self._find("toolchains/targets/*.toml")}

    def policies(self) -> dict[str, Path]:
        """List the policies, without reading them.

        Returns:
            The file of each, by its name.

        """
        return {path.stem: path for path in self._find("policy/*.toml")}

    def graph_folder(self, name: str) -> Path:
        """Find a graph.

        Args:
            name: The graph's name.

        Returns:
            The folder of its definition, weights and vectors.

        Raises:
            InputError: There is no such graph.

        """
        if (self.root / "graphs" / name / GRAPH_FILE).is_file():
            return self.root / "graphs" / name
        return _choose("graph", name, self.graphs())

    def target_file(self, name: str) -> Path:
        """Find a target.

        Args:
            name: The target's name.

        Returns:
            Its TOML file.

        Raises:
            InputError: There is no such target.

        """
        return _choose("target", name, self.targets())

    def target_files(self, name: str) -> list[Path]:
        """Find the files of a target.

        Args:
            name: The target's name.

        Returns:
            Its own file, then the one that it extends, and so on.

        Raises:
            InputError: One of them is missing or is not TOML, or the target ends up extending itself.

        """
        chain = [path := self.target_file(name)]
        while (base := _extends(files.read(path), self.show(path))) is not None:
            where, known = f"{self.show(path)}: extends", self.targets()
            if not isinstance(base, str):
                raise InputError(f"{where}: expected the name of one target, found {base!r:.100}")
            named = _choose("target", base, known, f"{where}: ")
            shipped = DEFAULTS / "toolchains" / "targets" / path.name  # a project's own `wave` may extend this one
            path = shipped if base == path.stem and shipped.is_file() else named
            if path in chain:
                cycle = " -> ".join(each.stem for each in (*chain, path))
                raise InputError(f"{where}: this target ends up extending itself: {cycle}", "Extend a shipped one.")
            chain.append(path)
        return chain

    def target(self, name: str) -> "Target":
        """Read a target, with those that it extends.

        Args:
            name: The target's name, such as `sim`.

        Returns:
            The board's chip, ABI and device profile.

        Raises:
            InputError: There is no such target, or one of its files is not valid.

        """
        from npuseal.targets.target import parse_target

        own, *bases = self.target_files(name)
        base = None
        for path in reversed(bases):
            base = parse_target(path.stem, files.read(path), self.show(path), base)
        return parse_target(name, files.read(own), self.show(own), base)

    def policy(self, name: str) -> "Policy":
        """Read a policy, with those that it extends.

        Args:
            name: The policy's name, or the path of its file.

        Returns:
            Its rules and waivers.

        Raises:
            InputError: There is no such policy, or one of its files is not valid.

        """
        from npuseal.policy import parse_policy

        return parse_policy([(self.show(path), files.read(path)) for path in self.policy_files(name)])

    def verified(self, path: Path) -> "Verified":
        """Read a bundle once, and check it under this project's own target and policies.

        Args:
            path: The bundle's file.

        Returns:
            The checked bytes as `bundle`, which has `digest`, `manifest` and `graph`; the `target`; the parsed `nbg`;
            and the policy `reports`.

        Raises:
            InputError: The file cannot be read, is no bundle, or is for a target that the project lacks.
            RefusedError: The bundle fails a check.

        """
        from npuseal.bundle.seal import open_bundle
        from npuseal.bundle.verify import verify

        logger.info("verifying %s", path)
        bundle = open_bundle(files.read(path), str(path))
        return verify(bundle, self.target(bundle.manifest.target), self.policy)

    def policy_files(self, name: str) -> list[Path]:
        """Find the files of a policy.

        Args:
            name: The policy's name, or the path of its file.

        Returns:
            Its own file, then the one that it extends, and so on.

        Raises:
            InputError: One of them is missing or is not TOML, or the policy ends up extending itself.

        """
        chain: list[Path] = []
        wanted: object = name
        while isinstance(wanted, str):
            if wanted.lower().endswith(".toml") or "/" in wanted:
                path = chain[-1].parent / wanted if chain else Path(wanted)
            else:
                where = f"{self.show(chain[-1])}: extends: " if chain else ""
                path = _choose("policy", wanted, self.policies(), where)
                if path.resolve() in chain:  # a project's own `compile` extends the one that npuseal ships
                    path = DEFAULTS / "policy" / path.name
            if path.resolve() in chain:
                raise InputError(f"{self.show(chain[-1])}: extends: this policy ends up extending itself")
            wanted = _extends(files.read(path), self.show(path))
            chain.append(path.resolve())
        return chain

    def show(self, path: Path) -> str:
        """Shorten a path for a message.

        Args:
            path: Any path.

        Returns:
            The path from the project's root if it is inside it, and else as it was given.

        """
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _find(self, pattern: str) -> list[Path]:
        return [path for root in dict.fromkeys((DEFAULTS, self.root)) for path in sorted(root.glob(pattern))]


@functools.lru_cache
def _extends(data: bytes, source: str) -> object:
    """Each stage of a build asks, several times."""
    return load_toml(data, source).get("extends")


def _choose(kind: str, name: str, known: dict[str, Path], where: str = "") -> Path:
    if name not in known:
        mistake = unknown(kind, name, known)
        raise InputError(where + mistake.message, mistake.hint)
    return known[name]
