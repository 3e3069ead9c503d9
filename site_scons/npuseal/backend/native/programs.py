"""Cross-compile a graph's programs: a small generated table, linked with fixed C++ that is built once."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from npuseal.backend import table as tables
from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.kernel import Kernel
from npuseal.backend.kernels import kernel_named
from npuseal.backend.lookup import gets_table, lookup_table
from npuseal.backend.lowerings import lower
from npuseal.backend.native.render import render
from npuseal.backend.native.sdk import Sdk
from npuseal.backend.native.toolchain import COMMON_FLAGS, Compiler
from npuseal.backend.plan import Plan
from npuseal.bundle.libraries import TIM_VX, other_vtables
from npuseal.bundle.members import library_name
from npuseal.errors import RefusedError
from npuseal.graph.model import Graph
from npuseal.graph.passes import run_passes
from npuseal.graph.timeouts import timeouts
from npuseal.policy.vtables import release_of
from npuseal.project import files_under, fingerprint
from npuseal.schema import Bytes, sha256
from npuseal.targets.runtimes import TIMVX, Runtime
from npuseal.targets.target import Target
from npuseal.tools import built_once

SOURCES = Path(__file__).parent / "src"
TEMPLATES = Path(__file__).parent / "templates"

HARDENING = ("-fPIC", "-fstack-protector-strong", "-fstack-clash-protection", "-D_FORTIFY_SOURCE=2")
PROVABILITY = (
    *("-fno-exceptions", "-fno-rtti", "-fno-jump-tables"),  # each brings indirect branches
    *("-fno-devirtualize", "-fno-section-anchors", "-fno-ipa-ra"),  # keep calls and addresses in their plain form
    *("-ffunction-sections", "-fdata-sections"),  # so that the linker drops what a program does not call
    *("-fvisibility-inlines-hidden", "-fno-sized-deallocation", "-mno-outline-atomics"),
)
KEEP_WEIGHTS = "-Wl,--undefined=npuseal_weights"  # policy looks for that table even where no code reads it
LINKING = ("-Wl,-z,relro,-z,now,-z,noexecstack,-z,separate-code,--gc-sections,--as-needed,--strip-debug", KEEP_WEIGHTS)
EXPORTS = ("create", "infer", "reset", "stats", "destroy", "message")
BRANCH_PROTECTION = {"pac": "pac-ret", "bti": "bti"}


@dataclass(frozen=True)
class Program:
    source: bytes
    binary: bytes


@dataclass(frozen=True)
class ProgramBuilder:
    compiler: Compiler
    sdk: Sdk
    target: Target
    runtime: Runtime = TIMVX
    interface: Path | None = None  # the library that stands for any other runtime; its name is the one that is needed

    @property
    def running_libraries(self) -> Mapping[str, bytes]:
        """Those that go to a device with the runner."""
        return self.sdk.shipped if self.runtime is TIMVX else {}

    def compile_program(self, graph: Graph, plan: Plan | None = None) -> Program:
        """By default, from the graph's plan as today's lowering makes it."""
        plan = plan or lower(run_passes(graph), self.target)
        kernels = [kernel_named(step.kernel) for step in plan.steps]
        source = _generate(
            "compile.cc.j2",
            graph,
            tables.table_of(plan),
            watchdog=timeouts(graph).compile_seconds,
            weights_size=len(plan.weights),
            kernels=[kernel.name for kernel in kernels],
            description=_description(graph),
        )
        parts: list[str | Kernel] = ["compile", "process", "vx", *dict.fromkeys(kernels)]
        return self.link(source, plan.weights, parts, ["-pie"])

    def runner(self, graph: Graph, nbg: Bytes) -> Program:
        flags = ["-pie", *self._run_path("$ORIGIN/../lib")]
        return self.link(_runner_source(graph, nbg), b"", ["run", "process", *self._running_parts], flags)

    def library(self, graph: Graph, nbg: Bytes, arithmetic: Arithmetic | None = None) -> Program:
        """Its functions have the graph's name, so that one application can use several graphs."""
        table, prefix = lookup_table(graph, arithmetic) if gets_table(graph) else b"", library_name(graph.name)
        flags = [
            *("-shared", f"-Wl,-soname,lib{prefix}.so,--version-script=exports,--no-undefined"),
            *(f"-Wl,--defsym={prefix}_{name}=npuseal_export_{name}" for name in EXPORTS),
            *self._run_path("$ORIGIN"),
        ]
        exports = {"exports": f"{{ global: {''.join(f'{prefix}_{name}; ' for name in EXPORTS)}local: *; }};".encode()}
        parts = ["library", *self._running_parts]
        return self.link(_runner_source(graph, nbg, len(table)), table, parts, flags, exports)

    def link(
        self,
        source: bytes,
        weights: Bytes,
        parts: Sequence[str | Kernel],
        flags: Sequence[str],
        more: Mapping[str, bytes] | None = None,
    ) -> Program:
        with ThreadPoolExecutor(2) as pool:
            checked = pool.submit(self.check_vtables)
            objects = list(pool.map(self.fixed_object, parts))
        checked.result()
        interface = None if TIMVX.source in parts else self.interface
        vendor = {interface.name: interface} if interface else {TIM_VX: self.sdk.library}
        inputs: dict[str, Bytes | Path] = {"graph.cc": source, "constants.bin": weights, **vendor, **(more or {})}
        # Whether the SDK's own needs are met is decided against the image, when publishing.
        libraries = [*vendor, "-Wl,--allow-shlib-undefined"]
        arguments: list[str | Path] = [*self.flags, *LINKING, *flags, "graph.cc", *objects, *libraries]
        return Program(source, self.compiler.build(arguments, inputs | self._headers))

    @property
    def flags(self) -> list[str]:
        protection = "+".join(BRANCH_PROTECTION[kind] for kind in self.target.abi.branch_protection) or "none"
        return [
            *COMMON_FLAGS,
            *HARDENING,
            *PROVABILITY,
            f"-mbranch-protection={protection}",
            "-Isrc",
            "-isystem",
            "sdk",
        ]

    def fixed_object(self, part: str | Kernel) -> Path:
        if isinstance(part, Kernel):
            return self._compile_once(part.name, render(TEMPLATES / "kernel.cc.j2", kernel=part), "-c")
        return self._compile_once(part, (SOURCES / f"{part}.cc").read_bytes(), "-c")

    def check_vtables(self) -> None:
        """Policy reads virtual calls by their offsets, so the target's must be those of the headers in use."""
        assembly = self._compile_once("vtables", (SOURCES / "vtables.cc").read_bytes(), "-S").read_text()
        pattern = r"^([A-Za-z]+)_([A-Za-z]+):\s+\.xword\s+(\d+)"
        found = {f"{kind}::{name}": int(at) for kind, name, at in re.findall(pattern, assembly, re.MULTILINE)}
        if self.sdk.vtables and found != self.sdk.vtables:
            raise RefusedError(
                f"{self.sdk.include}: these are the headers of {release_of(found)}, "
                f"but the SDK's library has the vtables of {release_of(self.sdk.vtables)}",
                "Give the headers that the library was built with.",
            )
        if found != self.target.abi.vtables:
            raise other_vtables("TIM-VX's headers", found, self.target)

    @property
    def _running_parts(self) -> list[str]:
        return ["npu", "state", "sha256", self.runtime.source]

    @property
    def _headers(self) -> dict[str, Path]:
        # An SDK may be a sysroot's /usr, whose other headers must not replace the toolchain's.
        return {"src": SOURCES, "sdk/tim": self.sdk.include / "tim"}

    def _run_path(self, folder: str) -> list[str]:
        """To the sealed libraries. Unlike a RUNPATH, an RPATH serves their needs too, and beats LD_LIBRARY_PATH."""
        return [f"-Wl,--disable-new-dtags,-rpath,{folder}"] if self.running_libraries else []

    def _compile_once(self, name: str, source: bytes, stage: str) -> Path:
        def build(folder: Path) -> None:
            output = self.compiler.build([*self.flags, stage, f"{name}.cc"], {f"{name}.cc": source, **self._headers})
            (folder / "object.o").write_bytes(output)

        inputs = [self.compiler.identity, self.sdk.headers_digest, _own_headers(), sha256(source), *self.flags]
        return built_once(name, inputs, build) / "object.o"


@functools.cache
def _own_headers() -> str:
    return fingerprint(path for path in files_under(SOURCES) if path.suffix == ".h")


def _runner_source(graph: Graph, nbg: Bytes, table_size: int = 0) -> bytes:
    return _generate(
        "run.cc.j2",
        graph,
        tables.runner_table(graph),
        watchdog=timeouts(graph).frame_seconds,
        weights_size=table_size,
        pin_magic=tables.PIN_MAGIC,
        nbg_size=len(nbg),
        nbg_sha256=bytes.fromhex(sha256(nbg)),
    )


def _generate(template: str, graph: Graph, table: tables.Table, watchdog: int, **values: object) -> bytes:
    return render(
        TEMPLATES / template,
        name=graph.name,
        table=table,
        header=(len(table.tensors), len(table.steps), len(table.words), table.inputs, table.outputs, watchdog),
        weights_magic=tables.WEIGHTS_MAGIC.decode(),
        **values,
    )


def _description(graph: Graph) -> str:
    """For people; policy ignores it. Tensors go by position, as a user's name could look like a path."""
    fields = {
        "graph": graph.name,
        "operations": [node.op for node in graph.nodes],
        "inputs": [tensor.describe() for tensor in graph.select(graph.inputs)],
        "outputs": [tensor.describe() for tensor in graph.select(graph.outputs)],
    }
    return json.dumps(fields) + "\n"
