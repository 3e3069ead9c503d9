"""Compile and run variants of a graph, to see inside it or to find the node at fault. None of them is ever sealed."""

import bisect
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from npuseal import policy
from npuseal.backend.chip.arithmetic import Arithmetic, choose_arithmetic
from npuseal.backend.chip.profile import TRACE_FILE, Profile, parse_profile
from npuseal.backend.chip.reference import Reference
from npuseal.backend.lowerings import lower
from npuseal.backend.plan import Plan
from npuseal.conformance.links import UNMATCHED
from npuseal.conformance.rounding import NodeError, first_nodes, node_errors, with_taps
from npuseal.devices.device import COMPILE_ROOT, Task
from npuseal.errors import RefusedError
from npuseal.execution import vendor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import VIRTUAL, Settings
from npuseal.findings import OTHER_ARITHMETIC
from npuseal.graph.model import Array, Arrays, Graph
from npuseal.nbg import Nbg
from npuseal.nbg.contract import check_nbg
from npuseal.policy.elf import parse_elf
from npuseal.progress import progress
from npuseal.project import Project
from npuseal.sandbox import Outcome
from npuseal.targets.runtimes import RUNTIMES
from npuseal.targets.target import Target

FAULTS = {1, 128 + 6, 128 + 8, 128 + 11}  # refused, aborted, divided by zero, crashed


def profile_of(outcome: Outcome, plan: Plan, nbg: Nbg) -> Profile:
    """Of a profiled compile on the simulator."""
    log, trace = outcome.stdout + outcome.stderr, outcome.files.get(f"{COMPILE_ROOT}/a1-scratch/{TRACE_FILE}", b"")
    return parse_profile(log.decode(errors="replace"), trace, plan, nbg.layer_ids, nbg.pool_bytes)


@dataclass(frozen=True)
class Compiled:
    nbg: bytes
    profile: Profile | None
    reference: Reference


@dataclass(frozen=True)
class Probed:
    outputs: dict[str, Array]  # the graph's own
    errors: list[NodeError]
    inner: tuple[str, ...] = ()  # the other tensors that were seen

    @property
    def first_wrong(self) -> NodeError | None:
        return next((each for each in self.errors if each.is_wrong), None)


@dataclass(frozen=True)
class Prober:
    """Its programs pass the project's policies before they run, like any other."""

    context: ExecutionContext
    target: Target
    policy_named: Callable[[str], policy.Policy]
    compiler: vendor.LoggingDevice
    expects_reference: bool = True  # of another compiler too

    @classmethod
    def for_estimates(cls, project: Project, settings: Settings, target_name: str, logs: Path) -> Self:
        """On the simulator, whatever compiles the NBG. `sim` stands in for a chip that it cannot speak for."""
        target = project.target(target_name)
        if not (target.arithmetic and "simulator" in target.origins):
            target = project.target("sim")
        context = ExecutionContext(replace(settings, device=VIRTUAL, sdk=None, runtime=None))
        return cls(context, target, project.policy, vendor.LoggingDevice(context.simulator(target), logs))

    @property
    def is_virtual(self) -> bool:
        """Whether the compiler is the virtual device's, whose mode can be chosen and whose log can be read."""
        return self.compiler.device.origin == "simulator" and self.context.settings.device == VIRTUAL

    @property
    def libraries(self) -> Mapping[str, bytes]:
        return self.context.programs(self.target).sdk.shipped

    def compile(self, graph: Graph) -> Compiled:
        """In a mode that the simulator can run."""
        progress.info("compiling a probe of %d nodes and %d outputs", len(graph.nodes), len(graph.outputs))
        task = self.task(graph, plan := lower(graph, self.target), is_export=self.target.simulator_runs_export)
        data = vendor.compile_once(self.compiler, "probe-compile", task)
        nbg = check_nbg(data, "a probe's NBG", graph, self.target, self.compiler.device.origin, is_shipped=False)
        if not self.is_virtual:
            return Compiled(data, None, Reference(graph, self.expected_arithmetic(graph)))
        profile = profile_of(self.compiler.outcomes["probe-compile"], plan, nbg)
        return Compiled(data, profile, Reference(graph, choose_arithmetic(graph, self.target.arithmetic, profile)))

    def task(self, graph: Graph, plan: Plan, *, is_export: bool) -> Task:
        program = self.context.programs(self.target).compile_program(graph, plan).binary
        self._check("compile", policy.Subject(parse_elf(program, "probe"), self.target, graph, sealed_plan=plan))
        return vendor.compile_task(
            program, self.context.limits(graph), self.libraries, self.target.faults, graph.nodes, is_export=is_export
        )

    def expected_arithmetic(self, graph: Graph) -> Arithmetic:
        """Another compiler tells nothing of its choices, so it is held to those that the simulator's makes."""
        if not (self.expects_reference and self.target.arithmetic and "simulator" in self.target.origins):
            return choose_arithmetic(graph, None, None)
        profile, arithmetic = self.estimate(graph)
        if arithmetic.unmodelled and not profile.is_matched:
            hint = f"accept={OTHER_ARITHMETIC} holds it to the ideal result instead, within tolerance=N."
            raise RefusedError(f"{graph.name}: {UNMATCHED.why}", hint)
        return arithmetic

    def estimate(self, graph: Graph) -> tuple[Profile, Arithmetic]:
        """What the simulator's compiler makes of a graph for the real chip. Nothing runs."""
        simulator = self.compiler
        if not self.is_virtual:
            simulator = vendor.LoggingDevice(self.context.simulator(self.target), self.compiler.logs)
        task = self.task(graph, plan := lower(graph, self.target), is_export=self.target.mode == "export")
        data = vendor.compile_once(simulator, "rules", task)
        nbg = check_nbg(data, "the simulator's NBG", graph, self.target, is_shipped=False)
        profile = profile_of(simulator.outcomes["rules"], plan, nbg)
        return profile, choose_arithmetic(graph, self.target.arithmetic, profile)

    def run(self, graph: Graph, nbg: bytes, inputs: Arrays) -> dict[str, Array]:
        programs, frames = self.context.programs(self.target), len(inputs[graph.inputs[0]])
        runner = programs.runner(graph, nbg).binary
        self._check("run", policy.Subject(parse_elf(runner, "probe"), self.target, graph, nbg))
        members = {"bin/run": runner, "graph.nb": nbg, **programs.running_libraries}
        limits, packed = self.context.limits(graph, frames), graph.pack(graph.inputs, inputs)
        device = vendor.LoggingDevice(self.context.device(self.target), self.compiler.logs, self.compiler.records)
        return graph.unpack(graph.outputs, vendor.run_vectors(device, graph, members, limits, packed, "probe-run"))

    def probe(self, graph: Graph, names: Collection[str], inputs: Arrays) -> Probed:
        """Run the graph with the tensors `names` as further outputs."""
        tapped, taps = with_taps(graph, names)
        compiled = self.compile(tapped)
        found = self.run(tapped, compiled.nbg, inputs)
        seen = {n: graph.by_name[n].quantise(tapped.by_name[tap].dequantise(found[tap])) for n, tap in taps.items()}
        outputs, inner = {name: seen[name] for name in graph.outputs}, tuple(n for n in taps if n not in graph.outputs)
        return Probed(outputs, node_errors(compiled.reference, inputs, seen), inner)

    def trace(self, reference: Reference, inputs: Arrays) -> Probed:
        """Every tensor that exists on the chip. To show one between fused nodes would undo the fusion."""
        return self.probe(reference.graph, [each.name for step in reference.steps for each in step.outputs], inputs)

    def wrong_node(self, reference: Reference, inputs: Arrays) -> str:
        """For a graph whose results are wrong, a sentence that names the first node at fault."""
        with contextlib.suppress(RefusedError):  # the vendor may refuse the graph once it has taps
            if wrong := self.trace(reference, inputs).first_wrong:
                return f"The first node at fault is {wrong.describe()}"
        return self.wrong_together(reference.graph, inputs)

    def wrong_together(self, graph: Graph, inputs: Arrays) -> str:
        """The vendor has faults that arise only where it lets two tensors share memory, and a tap prevents that."""

        def is_wrong(part: Graph) -> bool:
            return self.probe(part, (), inputs).first_wrong is not None

        return f"The first node at fault, once it is joined to those before it, is {self._first(graph, is_wrong)}"

    @contextlib.contextmanager
    def naming_the_node(self, graph: Graph) -> Iterator[None]:
        """Where the simulator refuses the block's graph or crashes on it, add which node makes it do so."""
        try:
            yield
        except RefusedError as error:
            is_fault = any(each.status in FAULTS for each in self.compiler.outcomes.values())
            if is_fault and self.compiler.device.origin == "simulator" and not self.context.settings.limits:
                node = self._first(graph, lambda part: not self.compile(part))
                error.message += f"\n  The first node at fault is {node}"
            raise

    def _first(self, graph: Graph, is_faulty: Callable[[Graph], bool]) -> str:
        def fails(count: int) -> bool:
            try:
                return is_faulty(first_nodes(graph, count))
            except RefusedError:
                return True

        return graph.locate(graph.nodes[bisect.bisect_left(range(1, len(graph.nodes)), True, key=fails)])  # noqa: FBT003

    def _check(self, name: str, subject: policy.Subject) -> None:
        rules = self.policy_named(RUNTIMES[self.context.runtime(self.target)].policy(name))
        policy.check(rules, subject).require_pass(f"a probe's bin/{name}")
