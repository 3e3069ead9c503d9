"""The pinned wheel's TIM-VX headers, changed to agree with another release wherever npuseal's programs can tell."""

import shutil
from pathlib import Path

from npuseal.schema import sha256
from npuseal.targets.releases import PREVIOUS
from npuseal.targets.target import Abi
from npuseal.tools import Tool, built_once, require

# Each is a header, a text in it, and what takes its place.
TO_PREVIOUS = (
    ("graph.h", "virtual void SetCompileOption(const CompileOption&) = 0;", ""),
    ("ops.h", '#include "tim/vx/ops/grucell.h"', ""),
    ("ops/grucell.h", "bool reset_after", "int32_t reset_after"),
)


def headers_for(abi: Abi) -> tuple[Path, str]:
    """The folder that holds tim/, and a digest of its contents."""
    pinned = require(Tool.TIM_VX_SDK) / "include"
    if abi.vtables != PREVIOUS.vtables:
        return pinned, Tool.TIM_VX_SDK.pin

    def build(folder: Path) -> None:
        shutil.copytree(pinned / "tim", folder / "tim", copy_function=shutil.copyfile)
        for name, old, new in TO_PREVIOUS:
            header = folder / "tim/vx" / name
            header.write_bytes(header.read_bytes().replace(old.encode(), new.encode()))

    digest = sha256(f"{Tool.TIM_VX_SDK.pin} {TO_PREVIOUS}".encode())
    return built_once("headers", [digest], build), digest
