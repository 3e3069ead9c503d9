"""Conan packages for a board. They live in the user's own Conan home, with the user's remotes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from npuseal.errors import BlockedError
from npuseal.project import DEFAULTS
from npuseal.tools.packages import PROFILE, Tool, require

HOST_PROFILE = DEFAULTS / "toolchains" / "profiles" / "linux-aarch64"


def package_folder(reference: str) -> Path:
    """Of a package for AArch64, such as a board's TIM-VX. Conan downloads it if it must, and builds nothing."""
    profiles = (f"--profile:host={HOST_PROFILE}", f"--profile:build={PROFILE}")
    command = [sys.executable, "-m", "conans.conan", "install", f"--requires={reference}", *profiles, "--format=json"]
    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run([*command, "-verror"], cwd=scratch, stdout=subprocess.PIPE, check=False)
    if result.returncode:
        hint = "It needs a binary for the settings that `npuseal conan profile` prints."
        raise BlockedError(f"sdk=: Conan cannot install {reference}; the reason is above", hint)
    return Path(json.loads(result.stdout)["graph"]["nodes"]["1"]["package_folder"])


def host_profile() -> str:
    """With npuseal's own cross compiler."""
    start = require(Tool.GCC_AARCH64) / "bin" / "aarch64-conda-linux-gnu-"
    compilers = json.dumps({"c": f"{start}gcc", "cpp": f"{start}g++"})
    return f"{HOST_PROFILE.read_text()}\n[conf]\ntools.build:compiler_executables={compilers}\n"
