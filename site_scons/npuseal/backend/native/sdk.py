"""The TIM-VX that programs are built against: the interface library, or the user's own, from sdk=DIR."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from npuseal import files
from npuseal.backend.native.archive import ARCHIVE, shared_from_archive
from npuseal.backend.native.toolchain import Compiler
from npuseal.bundle.archive import MEMBER_NAME
from npuseal.bundle.libraries import TIM_VX, check_library, too_old, with_abi_of
from npuseal.errors import InputError
from npuseal.policy.elf import Elf
from npuseal.policy.vtables import vtables_of
from npuseal.project import files_under, fingerprint
from npuseal.schema import sha256
from npuseal.targets.target import Target
from npuseal.tools import Tool, built_once

LIBRARY_FOLDERS = ("lib/aarch64-linux-gnu", "lib", "lib64")
OWN_SYMBOL = re.compile(r"_ZNK?3tim\w+", re.ASCII)
GLIBC = re.compile(r"ld-linux.*|lib(c|m|dl|pthread|rt)\.so.*")  # only the device's own works with its loader


@dataclass(frozen=True)
class Sdk:
    include: Path
    library: Path | bytes  # what programs are linked against
    headers_digest: str
    shipped: Mapping[str, bytes] = field(default_factory=dict)  # by their names in a bundle
    vtables: Mapping[str, int] | None = None  # those of the user's library, if they can be read


def load_sdk(folder: Path, target: Target, compiler: Compiler | None = None) -> Sdk:
    """What TIM-VX needs from its own folder ships with it. The device must have the rest."""
    include, path = _locate(folder)
    compiler = compiler or Compiler(Tool.GCC_AARCH64)
    library = shared_from_archive(path.parent, compiler) if path.name == ARCHIVE else files.read(path)
    tim_vx = check_library(TIM_VX, library, str(path), target)
    if tim_vx.soname not in {TIM_VX, ""}:
        raise InputError(f"{path}: expected the soname {TIM_VX}, found {tim_vx.soname!r}", "Link it with that soname.")
    with_abi_of(tim_vx, str(path), target)
    if b"DYNAMIC_FIXED_POINT" not in files.read(include / "tim/vx/types.h"):
        raise too_old(str(include), "the headers of TIM-VX 1.1.50 or older")
    shipped, wanted = {f"lib/{TIM_VX}": library}, list(tim_vx.needed)
    for name in wanted:
        if f"lib/{name}" in shipped or GLIBC.fullmatch(name) or not (path.parent / name).exists():
            continue
        if not MEMBER_NAME.fullmatch(f"lib/{name}"):
            raise InputError(f"sdk=: expected a library's name of letters, digits and ._+-, found {name!r}")
        shipped[f"lib/{name}"] = data = files.read(path.parent / name)
        wanted += check_library(name, data, str(path.parent / name), target).needed
    return Sdk(include, _stub(tim_vx, compiler), fingerprint(files_under(include / "tim")), shipped, vtables_of(tim_vx))


def _stub(tim_vx: Elf, compiler: Compiler) -> Path:
    """A library with the names of TIM-VX's own functions, and nothing else.

    The real one also exports weak copies of inline functions and templates. Linked against it, a program would keep
    and export its own copies, called or not, and policy cannot follow their indirect branches.
    """
    names = sorted({each.name for each in tim_vx.symbols if each.is_defined and each.is_function and not each.is_weak})
    lines = (f".globl {name}; .type {name}, %function; {name}: ret\n" for name in names if OWN_SYMBOL.fullmatch(name))
    source, flags = "".join(lines).encode(), ["-shared", "-nostdlib", f"-Wl,-soname,{TIM_VX}"]

    def build(folder: Path) -> None:
        (folder / TIM_VX).write_bytes(compiler.build([*flags, "stub.s"], {"stub.s": source}))

    return built_once("stub", [compiler.identity, *flags, sha256(source)], build) / TIM_VX


def _locate(folder: Path) -> tuple[Path, Path]:
    """The headers' folder and the library, which is the shared one if there are both."""
    include = folder / "include"
    candidates = (folder / home / name for name in (TIM_VX, ARCHIVE) for home in LIBRARY_FOLDERS)
    library, has_headers = next(filter(Path.exists, candidates), None), (include / "tim/vx/context.h").exists()
    if library is None or not has_headers:
        raise InputError(
            f"sdk=: expected include/tim/vx/context.h, and {TIM_VX} or {ARCHIVE} under {' or '.join(LIBRARY_FOLDERS)}, "
            f"in {folder}; found no {'library' if has_headers else 'headers'}",
            "Give the folder that TIM-VX's AArch64 build was installed to.",
        )
    return include, library
