"""Conan owns every native tool. A receipt for each one lets later builds find it without starting Conan."""

import enum
import functools
import json
import logging
import os
import platform
import shlex
import subprocess
import sys
import tomllib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from npuseal import files
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.project import DEFAULTS, fingerprint, home

logger = logging.getLogger(__name__)

PROFILE = DEFAULTS / "toolchains" / "profiles" / "linux-x86_64"
# What runs during a build. Conan does not notice a changed file, so each build looks at these itself;
# `npuseal doctor` has Conan check all the others.
WATCHED = ("bin/*", "sbin/*", "lib/*.so*", "libexec/gcc/*/*/*", "include/tim/vx/*.h")
SUPERSEDED = (
    " A Debian mirror drops a package once it is superseded. If one was not found, set NPUSEAL_DEBIAN_MIRROR to "
    "Debian's snapshot archive of 10 August 2025, which keeps them all."
)


class Tool(enum.StrEnum):
    FORMAT_TOOLS = "format-tools"  # for EROFS, Android's sparse images and cpio
    GCC_AARCH64 = "gcc-aarch64"
    GCC_X86_64 = "gcc-x86_64"
    IMAGE_TOOLS = "image-tools"
    QEMU_BUBBLEWRAP = "qemu-bubblewrap"
    TIM_VX_SDK = "tim-vx-sdk"

    @property
    def lock(self) -> Path:
        return DEFAULTS / "toolchains" / "locks" / f"{self}.toml"

    @property
    def recipe(self) -> Path:
        name = self if self is Tool.TIM_VX_SDK else "conda-environment"
        return DEFAULTS / "packages" / name / "conanfile.py"

    @functools.cached_property
    def pin(self) -> str:
        """Changes whenever the tool's files may."""
        return fingerprint([self.lock, self.recipe, PROFILE])

    @property
    def receipt(self) -> Path:
        return home() / "receipts" / f"{self}-{self.pin[:16]}.json"

    def packages(self) -> list[dict[str, Any]]:
        return list(tomllib.loads(self.lock.read_text())["package"])


BUILD_TOOLS = (Tool.GCC_AARCH64, Tool.GCC_X86_64, Tool.QEMU_BUBBLEWRAP, Tool.TIM_VX_SDK)


@functools.cache
def require(tool: Tool) -> Path:
    """The tool's folder: fetched if need be, and unchanged since it was."""
    if (receipt := read_receipt(tool)) is None:
        with fetching() as lock:
            receipt = read_receipt(tool) or _fetch(tool, lock)
    folder = home() / str(receipt["folder"])
    logger.debug("%s is in %s", tool, folder)
    for name, (stamp, digest) in receipt["watched"].items():
        path = folder / name
        if not path.is_file() or (_stamp(path) != stamp and fingerprint([path]) != digest):
            raise RefusedError(
                f"{path} is not the file that was fetched for {tool}",
                f"Delete {folder}, and the next build fetches it again.",
            )
    return folder


def conan(
    *arguments: str | Path, capture: bool = True, lock: int | None = None, folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run Conan in `folder`, or in npuseal's own home. It changes the working folder, so it gets its own process."""
    (folder := folder or home() / "conan").mkdir(parents=True, exist_ok=True)
    logger.debug("conan %s", shlex.join(map(str, arguments)))
    return subprocess.run(
        [sys.executable, "-m", "conans.conan", *arguments],
        env={**os.environ, "CONAN_HOME": str(folder)},
        cwd=folder if capture else None,
        stdout=subprocess.PIPE if capture else None,
        pass_fds=[] if lock is None else [lock],
        text=True,
        check=False,
    )


class Cache(NamedTuple):
    """A Conan home, while `fetching` is held. Whatever Conan fails to do in it raises `failure`."""

    lock: int
    failure: NpusealError
    folder: Path | None = None

    def run(self, *arguments: str | Path) -> str:
        result = conan(*arguments, "-verror", lock=self.lock, folder=self.folder)
        if result.returncode:
            raise self.failure
        return result.stdout

    def export(self, tool: Tool) -> str:
        """The exact revision, because a warm Conan home would silently keep an older recipe."""
        exported = json.loads(self.run("export", tool.recipe, f"--name={tool}", "--no-remote", "--format=json"))
        return str(exported["reference"])

    def install(self, reference: str, build: str) -> Path:
        options = (f"--profile:all={PROFILE}", "--envs-generation=false", f"--build={build}", "--no-remote")
        graph = json.loads(self.run("install", f"--requires={reference}", *options, "--format=json"))["graph"]
        return Path(graph["nodes"]["1"]["package_folder"])


def fetching() -> AbstractContextManager[int]:
    """A lock for Conan to inherit, as Conan carries on if only the build that started it is killed."""
    return files.locked(home() / "conan.lock", "waiting for another build to fetch the tools")


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def read_receipt(tool: Tool) -> dict[str, Any] | None:
    try:
        receipt: dict[str, Any] = json.loads(tool.receipt.read_bytes())
    except (OSError, ValueError):
        return None
    return receipt if (home() / receipt["folder"]).is_dir() else None


def _fetch(tool: Tool, lock: int) -> dict[str, Any]:
    if (found := (platform.system(), platform.machine())) != ("Linux", "x86_64"):
        raise BlockedError(f"the vendor's simulator needs x86-64 Linux, and this is {found[1]} {found[0]}")
    sys.stderr.write(f"npuseal: fetching {tool} into {home()} (once)\n")
    failure = BlockedError(
        f"{tool} could not be fetched; the reason is above",
        "The first build needs PyPI and conda-forge. It follows pip's settings and HTTPS_PROXY, and "
        "NPUSEAL_CONDA_CHANNEL names a mirror of conda-forge. It is safe to run the command again. "
        "`npuseal tools restore` needs no network." + (SUPERSEDED if tool is Tool.FORMAT_TOOLS else ""),
    )
    cache = Cache(lock, failure)
    logger.info("exporting the recipe of %s", tool)
    reference = cache.export(tool)
    if tool.receipt.exists():  # its folder was deleted or half restored, which Conan's own records do not know
        cache.run("remove", f"{reference}:*", "--confirm")
    logger.info("downloading and installing %s", reference)
    folder = cache.install(reference, build="missing")
    conan("cache", "clean", "-verror", lock=lock)
    return write_receipt(tool, folder)


def write_receipt(tool: Tool, folder: Path) -> dict[str, Any]:
    watched = [path for pattern in WATCHED for path in folder.glob(pattern) if path.is_file()]
    receipt = {
        "folder": str(folder.relative_to(home())),
        "watched": {str(path.relative_to(folder)): [_stamp(path), fingerprint([path])] for path in watched},
    }
    files.write(tool.receipt, json.dumps(receipt).encode())
    return receipt
