"""Carry the tools to another machine: a ZIP that holds one archive from `conan cache save` for each tool."""

import contextlib
import hashlib
import json
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from npuseal import files
from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.project import home
from npuseal.tools.packages import Cache, Tool, fetching, read_receipt, require, write_receipt

MAX_UNPACKED_BYTES = 4 << 30  # of one tool, as is the next
MAX_MEMBERS = 100_000
MAX_LIST_BYTES = 1 << 16
AGAIN = "Nothing was restored. Copy the file again, or make a new one with `npuseal tools save`."
UNREADABLE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError, ValueError)


def save(path: Path, tools: Iterable[Tool]) -> str:
    """Fetches those that are missing. Returns the file's SHA-256."""
    folders = {tool: require(tool) for tool in tools}
    with _workplace() as (lock, scratch), files.replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as saved:
        for tool, folder in folders.items():
            cache = Cache(lock, BlockedError(f"{tool} could not be saved; the reason is above"))
            packages, archive = f"{cache.export(tool)}:*", scratch / _member(tool)
            changed = RefusedError(f"a file of {tool} has changed", f"Delete {folder}, and it is fetched again.")
            Cache(lock, changed).run("cache", "check-integrity", packages)
            cache.run("cache", "save", packages, "--no-source", f"--file={archive}", "-cc=core.gzip:compresslevel=1")
            saved.write(archive, archive.name)
            archive.unlink()
    return _sha256(path)


def restore(path: Path, sha256: str | None = None) -> dict[Tool, bool]:
    """Whether each tool in the file was restored: one that is here already is left alone."""
    if not path.is_file():
        raise InputError(f"{path}: expected a file, found {'something else' if path.exists() else 'none'}")
    if sha256 is not None and (found := _sha256(path)) != sha256.lower():
        raise RefusedError(f"{path}: expected SHA-256 {sha256}, found {found}", AGAIN)
    with _workplace() as (lock, scratch):
        try:
            wanted = _take_missing(path, scratch)
        except UNREADABLE as error:
            raise InputError(f"{path}: expected a whole file from `npuseal tools save`: {error}", AGAIN) from None
        # Conan replaces what it has with whatever it is given, so everything is first tried in a home of its own.
        references = {tool: _rehearse(tool, f"{path}: {tool}", scratch, lock) for tool in wanted if wanted[tool]}
        for tool, reference in references.items():
            failure = BlockedError(f"{tool} could not be restored; the reason is above", "It is safe to try again.")
            cache = Cache(lock, failure)
            files.write(tool.receipt, b"")  # if this is killed, the next fetch must not believe a half-filled folder
            cache.run("cache", "restore", scratch / _member(tool))
            write_receipt(tool, cache.install(reference, build="never"))
    return wanted


def _member(tool: Tool) -> str:
    return f"{tool}-{tool.pin[:16]}.tgz"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _workplace() -> Iterator[tuple[int, Path]]:
    """The lock, and a scratch folder. Its name is fixed, so that the next run clears what a killed one left."""
    with fetching() as lock:
        shutil.rmtree(scratch := home() / "transfer", ignore_errors=True)
        scratch.mkdir(mode=0o700)
        try:
            yield lock, scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _take_missing(path: Path, scratch: Path) -> dict[Tool, bool]:
    pinned = {_member(tool): tool for tool in Tool}
    with zipfile.ZipFile(path) as saved:
        entries = saved.infolist()
        if not entries or any(each.compress_type != zipfile.ZIP_STORED or each.flag_bits & 1 for each in entries):
            raise ValueError("it is another kind of ZIP")
        if strangers := [name for name in saved.namelist() if name not in pinned]:
            raise RefusedError(
                f"{path}: expected some of {', '.join(pinned)}, found {strangers[0]!r:.100}",
                "Nothing was restored. Save the tools with the same version of npuseal as this one.",
            )
        wanted = {pinned[name]: read_receipt(pinned[name]) is None for name in saved.namelist()}
        saved.extractall(scratch, [_member(tool) for tool in wanted if wanted[tool]])  # noqa: S202 - our own names
    return wanted


def _rehearse(tool: Tool, source: str, scratch: Path, lock: int) -> str:
    """Returns the recipe's reference. Conan runs a recipe to install it, so that comes after the comparison."""
    archive, folder = scratch / _member(tool), scratch / "conan"
    trial = Cache(lock, RefusedError(f"{source}: it fails Conan's checks; the reason is above", AGAIN), folder)
    reference = trial.export(tool)
    try:
        _check_archive(archive, reference)
    except (*UNREADABLE, OSError, RecursionError) as error:
        raise RefusedError(f"{source}: {error}", AGAIN) from None
    recipe = Path(trial.run("cache", "path", reference).rstrip("\n"))
    ours = _contents(recipe)
    trial.run("cache", "restore", archive)
    if _contents(recipe) != ours:
        raise RefusedError(f"{source}: its recipe or its lock differs from this npuseal's", AGAIN)
    trial.run("cache", "check-integrity", f"{reference}:*")
    trial.install(reference, build="never")
    shutil.rmtree(folder)
    return reference


def _contents(recipe: Path) -> dict[Path, bytes | None]:
    """Without Conan's manifest, which holds the time."""
    paths = (path for path in recipe.rglob("*") if path != recipe / "conanmanifest.txt")
    return {path: path.read_bytes() if stat.S_ISREG(path.lstat().st_mode) else None for path in paths}


def _check_archive(archive: Path, reference: str) -> None:
    """Conan unpacks an archive with full trust, and takes in every recipe that it lists."""
    is_folder: dict[PurePosixPath, bool] = {}
    size, listed = 0, b""
    with tarfile.open(archive, "r|gz") as tar:
        for member in tar:
            name, size = PurePosixPath(member.name), size + member.size
            if size > MAX_UNPACKED_BYTES or len(is_folder) >= MAX_MEMBERS:
                raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes or {MAX_MEMBERS:,} files")
            if name.is_absolute() or ".." in name.parts or str(name) != member.name or name in is_folder:
                raise ValueError(f"expected plain relative names, once each, found {member.name!r:.200}")
            is_set_id = member.isreg() and member.mode & (stat.S_ISUID | stat.S_ISGID)
            if not (member.isreg() or member.isdir() or member.issym()) or is_set_id:
                raise ValueError(f"{member.name!r:.200} is a hard link, a special file or set-ID")
            is_folder[name] = member.isdir()
            if member.name == "pkglist.json" and member.isreg() and member.size <= MAX_LIST_BYTES:
                listed = file.read() if (file := tar.extractfile(member)) else b""
    for name in is_folder:
        if not all(is_folder.get(parent, True) for parent in name.parents):
            raise ValueError(f"{str(name)!r:.200} lies behind a link")
    recipe, revision = reference.split("#")
    match json.loads(listed or b"{}"):
        case {**recipes} if list(recipes) == [recipe]:
            match recipes[recipe]:
                case {"revisions": {**revisions}} if list(revisions) == [revision]:
                    return
    raise ValueError(f"expected its list of packages to name only {reference}")
