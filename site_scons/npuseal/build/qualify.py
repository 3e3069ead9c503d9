"""Run a build's runner on its vectors. What cannot be run is recorded as such. What can be run must pass."""

from dataclasses import dataclass, field, replace

from npuseal.backend.chip.reference import Reference
from npuseal.build.build import Build
from npuseal.build.outputs import NbgRecord
from npuseal.bundle.manifest import Qualification
from npuseal.devices.device import place_of
from npuseal.errors import RefusedError
from npuseal.execution import vendor
from npuseal.execution.qualification import check_results, check_state, reference_vectors
from npuseal.execution.settings import VIRTUAL
from npuseal.graph.user_vectors import Vectors


@dataclass(frozen=True)
class Ran:
    vectors: Vectors
    qualification: Qualification
    observed: bytes = b""
    records: dict[str, object] = field(default_factory=dict)


def run_vectors(build: Build, given: Vectors) -> Ran:
    graph, context, made = build.graph, build.context, build.record(NbgRecord, "nbg.json")
    reference = Reference(graph, build.arithmetic) if build.arithmetic else None
    vectors = reference_vectors(reference, given) if reference else given
    names, unmodelled = vectors.names, build.arithmetic.unmodelled if build.arithmetic else None
    is_simulated = build.options.device == VIRTUAL
    if reason := vendor.obstacle(graph, build.target, made.nbg.version, names, is_simulated=is_simulated):
        return Ran(vectors, Qualification(ran_on=None, reason=reason, vectors=names, unmodelled=unmodelled))
    libraries = build.programs.running_libraries
    if build.options.runtime == "timvx":
        context.require_runnable(build.target, has_sdk=bool(libraries))
    device = vendor.LoggingDevice(context.device(build.target), build.path("logs"))
    members = {"graph.nb": build.read("graph.nb"), "bin/run": build.checked_binary("run"), **libraries}
    limits = context.limits(graph, len(names))

    def run(mode: str, inputs: bytes, size: int) -> bytes:
        return vendor.run_runner(device, vendor.runner_task(members, mode, limits, inputs), size, "state").stdout

    try:
        observed = vendor.run_vectors(device, graph, members, limits, vectors.inputs, "qualify")
    except vendor.UnknownChipError as error:
        if made.origin != "imported":  # the simulator compiled it, so it could have run it
            raise RefusedError(error.message) from None
        return Ran(vectors, Qualification(ran_on=None, reason=error.message, vectors=names))
    inner: tuple[str, ...] = ()
    if reference:
        checked = check_results(reference, vectors, observed, lambda: build.prober)
        vectors, inner = replace(vectors, expected=checked.expected), checked.inner
    comparison = vendor.require_agreement(device.device, graph, vectors.expected, observed, names)
    qualification = Qualification(
        ran_on=place_of(device.device),
        vectors=names,
        comparison=comparison,
        unmodelled=unmodelled,
        inner=inner,
        state_frames=check_state(graph, vectors, run, reference) if graph.state else 0,
    )
    return Ran(vectors, qualification, observed, device.records | (build.prober.compiler.records if inner else {}))
