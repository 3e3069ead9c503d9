"""The TIM-VX that programs are built against: the interface library, or the user's own, from sdk=DIR."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from npuseal import files
from npuseal.bundle.archive import MEMBER_NAME
from npuseal.bundle.libraries import TIM_VX, check_library
from npuseal.errors import InputError
from npuseal.project import files_under, fingerprint
from npuseal.targets.target import Target

GLIBC = re.compile(r"ld-linux.*|lib(c|m|dl|pthread|rt)\.so.*")  # only the device's own works with its loader


@dataclass(frozen=True)
class Sdk:
    include: Path
    library: Path | bytes
    headers_digest: str
    shipped: Mapping[str, bytes] = field(default_factory=dict)  # by their names in a bundle


def load_sdk(folder: Path, target: Target) -> Sdk:
    """What TIM-VX needs from its own folder ships with it. The device must have the rest."""
    include = folder / "include"
    home = next((folder / name for name in ("lib", "lib64") if (folder / name / TIM_VX).exists()), None)
    has_headers = (include / "tim/vx/context.h").exists()
    if home is None or not has_headers:
        raise InputError(
            f"sdk=: expected include/tim/vx/context.h and lib/{TIM_VX} in {folder}, "
            f"found no {'library' if has_headers else 'headers'}",
            "Give the folder that TIM-VX's AArch64 build was installed to.",
        )
    shipped, wanted = {}, [TIM_VX]
    for name in wanted:
        if not MEMBER_NAME.fullmatch(f"lib/{name}"):
            raise InputError(f"sdk=: expected a library's name of letters, digits and ._+-, found {name!r}")
        shipped[f"lib/{name}"] = data = files.read(home / name)
        needs = check_library(name, data, str(home / name), target).needed
        wanted += [
            each for each in needs if each not in wanted and not GLIBC.fullmatch(each) and (home / each).exists()
        ]
    return Sdk(include, shipped[f"lib/{TIM_VX}"], fingerprint(files_under(include)), shipped)
