"""One graph for one target: its folder under build/, and what its stages read there.

SCons makes one of these for every stage that it declares, so whatever is heavy is imported only when it is used.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from npuseal import files
from npuseal.build.options import Options
from npuseal.bundle.members import binaries_of, header_of, packages_of
from npuseal.errors import RefusedError
from npuseal.findings import OTHER_ARITHMETIC
from npuseal.project import Project
from npuseal.targets.runtimes import RuntimeName

if TYPE_CHECKING:
    from npuseal.backend.chip.arithmetic import Arithmetic
    from npuseal.backend.native.programs import Program, ProgramBuilder
    from npuseal.backend.plan import Plan
    from npuseal.conformance.probes import Prober
    from npuseal.execution.context import ExecutionContext
    from npuseal.graph.model import Graph
    from npuseal.schema import Bytes, M
    from npuseal.targets.target import Target


@dataclass(frozen=True)
class Build:
    project: Project
    options: Options
    target_name: str
    graph_name: str
    variant: str = ""  # tells apart the builds of one graph with different parameters
    source_folder: Path | None = None  # if it is not the graph's own
    generated: tuple[tuple[Path, Path], ...] = ()  # files of that folder, and where in a variant folder each is made

    @property
    def folder(self) -> Path:
        return self.project.root / "build" / self.target_name / f"{self.graph_name}{self.variant}"

    @property
    def bundle(self) -> Path:
        return self.project.root / "dist" / f"{self.graph_name}{self.variant}-{self.target_name}.tar"

    @property
    def model(self) -> Path | None:
        """The file that the graph is imported from, if it has no folder."""
        return self.options.model if self.graph_name == self.options.model_name else None

    @property
    def graph_folder(self) -> Path:
        return self.source_folder or self.project.graph_folder(self.graph_name)

    @property
    def binaries(self) -> dict[str, str]:
        return binaries_of(self.graph_name)

    def member(self, name: str) -> str:
        """Some files are named after the graph. Stages write those in braces."""
        named = {"{library}": self.binaries["library"], "{header}": header_of(self.graph_name)}
        named |= {f"{{{tool}}}": member for tool, member in packages_of(self.graph_name).items()}
        return named.get(name, name)

    def path(self, name: str) -> Path:
        return self.bundle if name == "{bundle}" else self.folder / self.member(name)

    def read(self, name: str) -> bytes:
        return files.read(self.path(name))

    def record(self, model: "type[M]", name: str) -> "M":
        from npuseal.schema import parse_json

        return parse_json(model, self.read(name), self.project.show(self.path(name)))

    def write(self, contents: "Mapping[str, Bytes]") -> None:
        for name, data in contents.items():
            files.write(self.path(name), data)

    def write_program(self, name: str, program: "Program") -> None:
        from npuseal.schema import canonical

        self.write({f"src/{name}.cc": program.source, f"abi/{name}.json": canonical(self.target.abi)})
        files.write(self.path(self.binaries[name]), program.binary, 0o755)

    def checked_binary(self, name: str) -> bytes:
        """Only the very bytes that policy passed are ever run."""
        from npuseal.policy import Report
        from npuseal.schema import sha256

        binary = self.read(self.binaries[name])
        if self.record(Report, f"policy/{name}.json").binary_sha256 != sha256(binary):
            raise RefusedError(f"{self.path(self.binaries[name])} changed after policy checked it", "Run `scons -c`.")
        return binary

    @cached_property
    def target(self) -> "Target":
        """With the ABI of the user's SDK, if there is one."""
        return self.programs.target if self.options.sdk else self.project.target(self.target_name)

    @cached_property
    def graph(self) -> "Graph":
        from npuseal.build.outputs import read_graph

        return read_graph(self.folder)

    @cached_property
    def plan(self) -> "Plan | None":
        from npuseal.build.outputs import read_plan

        return None if self.options.nbg else read_plan(self.folder)

    @cached_property
    def arithmetic(self) -> "Arithmetic | None":
        from npuseal.build.outputs import read_arithmetic

        return read_arithmetic(self.folder)

    @cached_property
    def prober(self) -> "Prober":
        from npuseal.build.compiler import choose_compiler
        from npuseal.conformance.probes import Prober
        from npuseal.execution.vendor import LoggingDevice

        context, target = self.context, self.target
        device = (
            context.simulator(target) if self.options.nbg else choose_compiler(context, target, self.options.compiler)
        )
        compiler, is_exact = LoggingDevice(device, self.path("logs")), OTHER_ARITHMETIC not in self.options.accept
        return Prober(context, target, self.project.policy, compiler, expects_reference=is_exact)

    @property
    def runtime(self) -> RuntimeName:
        return self.context.runtime(self.target)

    @cached_property
    def context(self) -> "ExecutionContext":
        from npuseal.execution.context import ExecutionContext

        return ExecutionContext(self.options, self.project.device_records)

    @cached_property
    def programs(self) -> "ProgramBuilder":
        return self.context.programs(self.project.target(self.target_name))

    @property
    def libraries(self) -> Mapping[str, bytes]:
        """Those of the user's SDK, which are sealed too."""
        return self.programs.sdk.shipped if self.options.sdk else {}
