"""The parts of the virtual device, each built once from the pinned tools."""

import functools
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from npuseal.backend.lowerings import used_kernels
from npuseal.backend.native.programs import SOURCES
from npuseal.backend.native.render import render
from npuseal.backend.native.sdk import Sdk
from npuseal.backend.native.toolchain import COMMON_FLAGS, Compiler
from npuseal.project import PACKAGE, files_under, fingerprint
from npuseal.schema import Bytes, sha256
from npuseal.targets.target import OPENVX_NAMES
from npuseal.tools import Tool, built_once, require

BRIDGE = SOURCES.with_name("bridge")
SHARED_HEADERS = ("words.h", "guarded.h", "openvx.h")
LOADER = "/simulator/lib/ld-linux-x86-64.so.2"
COMPILER = "/compiler"  # where a qualified package's libraries are mounted, if one takes the simulator's place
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
        """An AArch64 root file system: glibc 2.17, the C++ runtime, and the bridges as its TIM-VX and OpenVX."""

        def build(folder: Path) -> None:
            _copy([self.cross.runtime_library("ld-linux-aarch64.so.1")], folder / "lib")
            _copy(map(self.cross.runtime_library, SYSTEM), folder / "lib64")
            _strip(self.cross, folder / "lib64" / "libstdc++.so.6")
            flags = ["-shared", "-fPIC", "-fvisibility-inlines-hidden", "-s", "-Wl,-soname,libtim-vx.so"]
            (folder / "lib64" / "libtim-vx.so").write_bytes(self._bridge(self.cross, "guest", flags))
            # With no soname, a program needs it by the name that it was linked against.
            openvx = self._bridge(self.cross, "openvx_guest", ["-shared", "-fPIC", "-fvisibility=hidden", "-s"])
            for name in OPENVX_NAMES:
                (folder / "lib64" / name).write_bytes(openvx)

        return built_once("device-root", [self.cross.identity, self._sources], build)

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
                *("-Lvendor/lib", "-Wl,--allow-shlib-undefined", "-pthread"),
            ]
            for end, library in (("server", "-ltim-vx"), ("openvx_server", "-l:libOpenVX.so.1")):
                (folder / "bin" / end).write_bytes(self._bridge(self.native, end, [library, *flags]))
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
    def warden(self) -> Path:
        """The released name of `sandbox_init`."""
        return self.sandbox_init

    @property
    def interface(self) -> Sdk:
        """The vendor's headers, and a library that has the vendor's soname and symbols."""
        return Sdk(require(Tool.TIM_VX_SDK) / "include", self.root / "lib64" / "libtim-vx.so", Tool.TIM_VX_SDK.pin)

    @property
    def _host_inputs(self) -> list[str]:
        return [self.native.identity, Tool.QEMU_BUBBLEWRAP.pin, self._sources]

    @functools.cached_property
    def _sources(self) -> str:
        own = fingerprint([Path(__file__), *files_under(BRIDGE), *(SOURCES / name for name in SHARED_HEADERS)])
        return sha256(f"{own} {Tool.TIM_VX_SDK.pin} {[(k.name, k.parameters) for k in used_kernels()]}".encode())

    def _bridge(self, compiler: Compiler, end: str, flags: list[str]) -> bytes:
        constructors = list({kernel.cpp_class: kernel for kernel in used_kernels()}.values())
        inputs: dict[str, Bytes | Path] = {
            "bridge": BRIDGE,
            "src": SOURCES,
            "vendor": require(Tool.TIM_VX_SDK),
            **{each.stem: render(each, kernels=constructors) for each in BRIDGE.glob(f"{end}_*.j2")},
        }
        includes = ["-I.", "-Isrc", "-isystem", "vendor/include"]
        return compiler.build([*COMMON_FLAGS, "-O1", *includes, f"bridge/{end}.cc", *flags], inputs)


def _copy(paths: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copyfile(path, folder / path.name)
        (folder / path.name).chmod(0o755)


def _strip(compiler: Compiler, path: Path) -> None:
    """Nine tenths of it is debugging information, which every image made from it would carry."""
    path.write_bytes(compiler.build(["--strip-unneeded", "library"], {"library": path.read_bytes()}, driver="strip"))
