"""Run a pinned compiler so that nothing of this machine reaches its output."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from npuseal.errors import RefusedError
from npuseal.schema import Bytes
from npuseal.tools import Tool, require

TIMEOUT_SECONDS = 600
COMMON_FLAGS = ("-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror")
LAUNCHER_SETTINGS = ("CCACHE_", "DISTCC_", "SCCACHE_", "HOME", "XDG_")
TRIPLES = {Tool.GCC_AARCH64: "aarch64-conda-linux-gnu", Tool.GCC_X86_64: "x86_64-conda-linux-gnu"}


@dataclass(frozen=True)
class Compiler:
    tool: Tool
    launcher: str | None = None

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
        """What the compiler makes in an empty folder, where each input has only the name given here."""
        with tempfile.TemporaryDirectory(prefix="npuseal-") as name:
            folder = Path(name)
            for relative, content in inputs.items():
                if isinstance(content, Path):
                    (folder / relative).symlink_to(content)
                else:
                    (folder / relative).write_bytes(content)
            status, messages = self._run([str(self.program(driver)), *map(str, arguments), "-o", "output"], folder)
            if status != 0:
                raise RefusedError(f"the {self.tool} compiler failed:\n{messages.strip()[:4000]}")
            return (folder / "output").read_bytes()

    def _run(self, command: list[str], folder: Path) -> tuple[int, str]:
        environment = {"PATH": str(require(self.tool) / "bin"), "TMPDIR": str(folder), "LC_ALL": "C"}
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
            return 1, f"it did not finish in {TIMEOUT_SECONDS} seconds"
        return result.returncode, result.stderr.decode(errors="replace")
