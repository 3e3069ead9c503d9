"""Where things are: a project's own graphs, targets and policies, over those that npuseal ships."""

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


def fingerprint(paths: Iterable[Path]) -> str:
    """A digest of the files' names and contents, the same wherever their folder is."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def here(cls) -> "Project":
        """The nearest folder, from the working one up, that holds an SConstruct; else the working one."""
        start = Path.cwd()
        return cls(next((f for f in (start, *start.parents) if (f / "SConstruct").is_file()), start))

    @classmethod
    def create(cls, folder: Path) -> "Project":
        contents = {name: files.read(DEFAULTS / name) for name in ("SConstruct", f"graphs/erf_mask/{GRAPH_FILE}")}
        if existing := [name for name in contents if (folder / name).exists()]:
            raise InputError(f"{folder} already has {' and '.join(existing)}", "Choose another folder.")
        if not (folder / ".gitignore").exists():
            contents[".gitignore"] = b"/build/\n/dist/\n*.key\n"
        for name, content in contents.items():
            files.write(folder / name, content)
        return cls(folder.absolute())

    @property
    def device_records(self) -> Path:
        """Outside build/, which may be deleted at any time."""
        return self.root / "dist" / "device-records"

    def graphs(self) -> dict[str, Path]:
        return {path.parent.name: path.parent for path in self._find(f"graphs/*/{GRAPH_FILE}")}

    def targets(self) -> dict[str, Path]:
        return {path.stem: path for path in self._find("toolchains/targets/*.toml")}

    def policies(self) -> dict[str, Path]:
        return {path.stem: path for path in self._find("policy/*.toml")}

    def graph_folder(self, name: str) -> Path:
        if (self.root / "graphs" / name / GRAPH_FILE).is_file():
            return self.root / "graphs" / name
        return _choose("graph", name, self.graphs())

    def target_file(self, name: str) -> Path:
        return _choose("target", name, self.targets())

    def target(self, name: str) -> "Target":
        from npuseal.targets.target import parse_target

        path = self.target_file(name)
        return parse_target(name, files.read(path), self.show(path))

    def policy(self, name: str) -> "Policy":
        """A policy by its name, or by the path of its file."""
        from npuseal.policy import parse_policy

        return parse_policy([(self.show(path), files.read(path)) for path in self.policy_files(name)])

    def verified(self, path: Path) -> "Verified":
        """A bundle, read once and checked under this project's own target and policies."""
        from npuseal.bundle.seal import open_bundle
        from npuseal.bundle.verify import verify

        logger.info("verifying %s", path)
        bundle = open_bundle(files.read(path), str(path))
        return verify(bundle, self.target(bundle.manifest.target), self.policy)

    def policy_files(self, name: str) -> list[Path]:
        """The policy's file, then the one that it extends, and so on."""
        chain: list[Path] = []
        wanted: object = name
        while isinstance(wanted, str):
            if wanted.lower().endswith(".toml") or "/" in wanted:
                path = chain[-1].parent / wanted if chain else Path(wanted)
            else:
                path = _choose("policy", wanted, self.policies())
                if path.resolve() in chain:  # a project's own `compile` extends the one that npuseal ships
                    path = DEFAULTS / "policy" / path.name
            if path.resolve() in chain:
                raise InputError(f"{self.show(chain[-1])}: extends: this policy ends up extending itself")
            wanted = load_toml(files.read(path), self.show(path)).get("extends")
            chain.append(path.resolve())
        return chain

    def show(self, path: Path) -> str:
        """A path as it is shortest to read."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _find(self, pattern: str) -> list[Path]:
        return [path for root in dict.fromkeys((DEFAULTS, self.root)) for path in sorted(root.glob(pattern))]


def _choose(kind: str, name: str, known: dict[str, Path]) -> Path:
    if name not in known:
        raise unknown(kind, name, known)
    return known[name]
