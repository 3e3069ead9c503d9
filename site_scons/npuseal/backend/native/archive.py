"""Make libtim-vx.so from an SDK's libtim-vx.a.

Linked into a program, the vendor's code would be policy's to prove, and could not be swapped for the bridge.
"""

from pathlib import Path

from npuseal import files
from npuseal.backend.native.toolchain import Compiler
from npuseal.bundle.libraries import TIM_VX
from npuseal.errors import RefusedError
from npuseal.policy.elf import parse_elf
from npuseal.schema import Bytes, sha256
from npuseal.tools import built_once

ARCHIVE = "libtim-vx.a"
OVXLIB_ARCHIVE = "libtim_internal.a"  # some builds keep their own ovxlib apart
# An archive does not say which libraries it needs, but its imports do. The first prefix that fits decides.
PROVIDERS = {"vsi_": "libovxlib.so", "vxu": "libOpenVXU.so", "vx": "libOpenVX.so"}
FLAGS = ("-shared", f"-Wl,-soname,{TIM_VX},-z,relro,-z,noexecstack,--strip-debug,--allow-shlib-undefined")


def shared_from_archive(home: Path, compiler: Compiler) -> bytes:
    """`home` holds the archive. A library that lies there too is needed under its soname."""
    archives = {name: files.read(home / name) for name in (ARCHIVE, OVXLIB_ARCHIVE) if (home / name).exists()}
    beside = {name: files.read(home / name) for name in PROVIDERS.values() if (home / name).exists()}

    def link(libraries: dict[str, Bytes]) -> bytes:
        whole = ["-Wl,--whole-archive", *archives, "-Wl,--no-whole-archive"]
        try:
            return compiler.build([*FLAGS, *whole, "-Wl,--no-as-needed", *libraries], {**archives, **libraries})
        except RefusedError as error:
            hint = "It must be built for AArch64, with -fPIC and without link-time optimisation."
            raise RefusedError(f"{home / ARCHIVE} cannot be made a shared library: {error.message}", hint) from None

    def empty(name: str) -> bytes:
        return compiler.build(["-shared", "-nostdlib", f"-Wl,-soname,{name}", "empty.cc"], {"empty.cc": b""})

    def build(folder: Path) -> None:
        needed = {_provider(symbol.name) for symbol in parse_elf(link({}), TIM_VX).imports}
        libraries: dict[str, Bytes] = {n: beside.get(n) or empty(n) for n in PROVIDERS.values() if n in needed}
        (folder / TIM_VX).write_bytes(link(libraries))

    digests = [f"{name} {sha256(data)}" for name, data in (archives | beside).items()]
    return (built_once("tim-vx", [compiler.identity, *FLAGS, str(PROVIDERS), *digests], build) / TIM_VX).read_bytes()


def _provider(symbol: str) -> str | None:
    return next((library for prefix, library in PROVIDERS.items() if symbol.startswith(prefix)), None)
