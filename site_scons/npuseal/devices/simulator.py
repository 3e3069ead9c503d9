"""The parts of the virtual device, each built once from the pinned tools."""

import functools
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from npuseal.backend.lowerings import used_kernels
from npuseal.backend.native.headers import headers_for
from npuseal.backend.native.programs import SOURCES
from npuseal.backend.native.render import render
from npuseal.backend.native.sdk import Sdk
from npuseal.backend.native.toolchain import COMMON_FLAGS, Compiler
from npuseal.policy.vtables import METHODS, SLOT_BYTES, VTABLES
from npuseal.project import PACKAGE, files_under, fingerprint
from npuseal.schema import Bytes, sha256
from npuseal.targets.releases import PREVIOUS
from npuseal.targets.runtimes import RUNTIMES, TIMVX
from npuseal.targets.target import Abi
from npuseal.tools import Tool, built_once, require

BRIDGE = SOURCES.with_name("bridge")
SHARED_HEADERS = ("words.h", "guarded.h", "openvx.h", "viplite.h")
LOADER = "/simulator/lib/ld-linux-x86-64.so.2"
COMPILER = "/compiler"  # where a qualified package's libraries are mounted, if one takes the simulator's place
VTABLE_SLOTS = 32  # more than any release has
SYSTEM = (
    *("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"),
    *("libstdc++.so.6", "libgcc_s.so.1"),
)
QEMU_NEEDS = (
    *("libcapstone.so.5", "libz.so.1", "libglib-2.0.so.0", "libgmodule-2.0.so.0"),
    *("libiconv.so.2", "libpcre2-8.so.0"),
)


@dataclass(frozen=True)
class SimulatorFiles:
    cross: Compiler
    native: Compiler

    @functools.cached_property
    def root(self) -> Path:
        """The root file system for the TIM-VX that a target has by default."""
        return self.root_for(Abi())

    def root_for(self, abi: Abi) -> Path:
        """An AArch64 root file system: glibc 2.17, the C++ runtime, and a bridge for each runtime."""

        def build(folder: Path) -> None:
            _copy([self.cross.runtime_library("ld-linux-aarch64.so.1")], folder / "lib")
            _copy(map(self.cross.runtime_library, SYSTEM), folder / "lib64")
            _strip(self.cross, folder / "lib64" / "libstdc++.so.6")
            flags = ["-shared", "-fPIC", "-fvisibility-inlines-hidden", "-s"]
            for runtime in RUNTIMES.values():
                # With no soname, a program needs it by the name that it was linked against.
                own = ["-Wl,-soname,libtim-vx.so"] if runtime is TIMVX else ["-fvisibility=hidden"]
                guest = self._bridge(self.cross, f"{runtime.bridge}guest", flags + own, abi)
                for name in runtime.libraries:
                    (folder / "lib64" / name).write_bytes(guest)

        return built_once("device-root", [self.cross.identity, self._sources, str(_vtables(abi))], build)

    @functools.cached_property
    def host(self) -> Path:
        """The x86-64 side without any library of the vendor's: QEMU and the bridges' servers."""

        def build(folder: Path) -> None:
            qemu = require(Tool.QEMU_BUBBLEWRAP)
            _copy(map(self.native.runtime_library, (*SYSTEM, Path(LOADER).name)), folder / "lib")
            _copy((qemu / "lib" / name for name in QEMU_NEEDS), folder / "lib")
            _strip(self.native, folder / "lib" / "libstdc++.so.6")
            _copy([qemu / "bin" / "qemu-execve-aarch64"], folder / "bin")
            flags = [
                *("-s", f"-Wl,--dynamic-linker={LOADER}"),
                f"-Wl,--disable-new-dtags,-rpath,{COMPILER}/lib:/simulator/lib",
                *("-Lvendor/lib", "-Wl,--allow-shlib-undefined", "-pthread", "-ldl"),
            ]
            for runtime in RUNTIMES.values():
                end, library = f"{runtime.bridge}server", f"-l:{runtime.simulator_library}"
                (folder / "bin" / end).write_bytes(self._bridge(self.native, end, [library, *flags], Abi()))
                (folder / "bin" / end).chmod(0o755)

        return built_once("host", self._host_inputs, build)

    @functools.cached_property
    def simulator(self) -> Path:
        """The host side with the pinned wheel's libraries. Either is mounted at /simulator."""

        def build(folder: Path) -> None:
            sdk = require(Tool.TIM_VX_SDK)
            shutil.copytree(self.host, folder, dirs_exist_ok=True)
            _copy((sdk / "lib").iterdir(), folder / "lib")
            _copy((sdk / "include" / "CL").iterdir(), folder / "include" / "CL")

        return built_once("simulator", self._host_inputs, build)

    @functools.cached_property
    def sandbox_init(self) -> Path:
        source = PACKAGE / "sandbox" / "sandbox_init.cc"

        def build(folder: Path) -> None:
            program = self.native.build(
                [*COMMON_FLAGS, "-static", "-s", "sandbox_init.cc"], {"sandbox_init.cc": source}
            )
            (folder / "sandbox_init").write_bytes(program)
            (folder / "sandbox_init").chmod(0o755)

        return built_once("sandbox_init", [self.native.identity, fingerprint([source])], build) / "sandbox_init"

    @property
    def interface(self) -> Sdk:
        """The interface for the TIM-VX that a target has by default."""
        return self.interface_for(Abi())

    def interface_for(self, abi: Abi) -> Sdk:
        """The vendor's headers, and a library that has the vendor's soname and symbols."""
        include, digest = headers_for(abi)
        return Sdk(include, self.root_for(abi) / "lib64" / "libtim-vx.so", digest)

    @property
    def _host_inputs(self) -> list[str]:
        return [self.native.identity, Tool.QEMU_BUBBLEWRAP.pin, self._sources]

    @functools.cached_property
    def _sources(self) -> str:
        own = fingerprint([Path(__file__), *files_under(BRIDGE), *(SOURCES / name for name in SHARED_HEADERS)])
        return sha256(f"{own} {Tool.TIM_VX_SDK.pin} {[(k.name, k.parameters) for k in used_kernels()]}".encode())

    def _bridge(self, compiler: Compiler, end: str, flags: list[str], abi: Abi) -> bytes:
        constructors = list({kernel.cpp_class: kernel for kernel in used_kernels()}.values())
        values = {"kernels": constructors, "vtables": _vtables(abi), "has_int_flags": abi.vtables == PREVIOUS.vtables}
        inputs: dict[str, Bytes | Path] = {
            "bridge": BRIDGE,
            "src": SOURCES,
            "vendor": require(Tool.TIM_VX_SDK),
            **{each.stem: render(each, **values) for each in BRIDGE.glob(f"{end}_*.j2")},
        }
        includes = ["-I.", "-Isrc", "-isystem", "vendor/include"]
        return compiler.build([*COMMON_FLAGS, "-O1", *includes, f"bridge/{end}.cc", *flags], inputs)


def _vtables(abi: Abi) -> dict[str, tuple[str, list[str | None]]]:
    """By class: its vtable's symbol, and the method in each slot that the bridge carries."""
    methods = {(name.partition("::")[0], offset): METHODS.get(name) for name, offset in abi.vtables.items()}
    return {
        name: (symbol, [methods.get((name, slot * SLOT_BYTES)) for slot in range(VTABLE_SLOTS)])
        for name, symbol in VTABLES.items()
    }


def _copy(paths: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copyfile(path, folder / path.name)
        (folder / path.name).chmod(0o755)


def _strip(compiler: Compiler, path: Path) -> None:
    """Nine tenths of it is debugging information, which every image made from it would carry."""
    path.write_bytes(compiler.build(["--strip-unneeded", "library"], {"library": path.read_bytes()}, driver="strip"))
