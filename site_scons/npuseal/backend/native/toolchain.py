"""Run a pinned compiler so that nothing of this machine reaches its output."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from npuseal.errors import RefusedError
from npuseal.schema import Bytes
from npuseal.tools import Tool, require

TIMEOUT_SECONDS = 600
COMMON_FLAGS = ("-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror")
LAUNCHER_SETTINGS = ("CCACHE_", "DISTCC_", "SCCACHE_", "HOME", "XDG_")
TRIPLES = {Tool.GCC_AARCH64: "aarch64-conda-linux-gnu", Tool.GCC_X86_64: "x86_64-conda-linux-gnu"}


class Containers(Protocol):
    def compile(
        self, command: Sequence[str], folder: Path, needs: Sequence[Path], environment: Mapping[str, str], seconds: int
    ) -> tuple[int | None, bytes]:
        """Run it in `folder`, seeing nothing else but `needs`. Its status (None if it ran out of time) and messages."""


@dataclass(frozen=True)
class Compiler:
    tool: Tool
    launcher: str | None = None
    containers: Containers | None = None

    @property
    def identity(self) -> str:
        return self.tool.pin

    @property
    def sysroot(self) -> Path:
        return require(self.tool) / TRIPLES[self.tool] / "sysroot"

    def runtime_library(self, name: str) -> Path:
        """One of glibc's or GCC's shared libraries, as programs built here need it."""
        folders = [self.sysroot / "lib64", *require(self.tool).glob("lib/gcc/*/*")]
        return next(folder / name for folder in folders if (folder / name).exists())

    def program(self, name: str) -> Path:
        return require(self.tool) / "bin" / f"{TRIPLES[self.tool]}-{name}"

    def build(self, arguments: Sequence[str | Path], inputs: Mapping[str, Bytes | Path], driver: str = "g++") -> bytes:
        """What the compiler makes in an empty folder, where each input has only the name given here.

        Any other file must be among the arguments as a Path, or a container will not have it.
        """
        with tempfile.TemporaryDirectory(prefix="npuseal-") as name:
            folder = Path(name)
            for relative, content in inputs.items():
                (folder / relative).parent.mkdir(exist_ok=True)
                if isinstance(content, Path):
                    (folder / relative).symlink_to(content)
                else:
                    (folder / relative).write_bytes(content)
            command = [str(self.program(driver)), *map(str, arguments), "-o", "output"]
            needs = [each for each in (require(self.tool), *arguments, *inputs.values()) if isinstance(each, Path)]
            status, messages = self._run(command, folder, needs)
            if status is None:
                raise RefusedError(f"the {self.tool} compiler did not finish in {TIMEOUT_SECONDS} seconds")
            if status != 0:
                said = messages.decode(errors="replace").strip()[:4000]
                raise RefusedError(f"the {self.tool} compiler failed:\n{said}")
            return (folder / "output").read_bytes()

    def _run(self, command: list[str], folder: Path, needs: list[Path]) -> tuple[int | None, bytes]:
        environment = {"PATH": str(require(self.tool) / "bin"), "TMPDIR": str(folder), "LC_ALL": "C"}
        if self.containers:
            return self.containers.compile(command, folder, needs, environment, TIMEOUT_SECONDS)
        if self.launcher:
            environment["PATH"] += os.pathsep + os.environ.get("PATH", os.defpath)
            # By default ccache knows a compiler by its file's time, which differs from machine to machine.
            environment["CCACHE_COMPILERCHECK"] = f"string:{self.identity}"
            environment |= {name: value for name, value in os.environ.items() if name.startswith(LAUNCHER_SETTINGS)}
        try:
            result = subprocess.run(
                [self.launcher, *command] if self.launcher and command[0].endswith("g++") else command,
                cwd=folder,
                env=environment,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return None, b""
        return result.returncode, result.stderr
