"""Run a build's runner on its vectors. What cannot be run is recorded as such. What can be run must pass."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from npuseal.backend.chip.profile import Profile
from npuseal.backend.chip.reference import Reference
from npuseal.build.build import Build
from npuseal.build.outputs import NbgRecord
from npuseal.build.stages import written
from npuseal.bundle.members import ORIGINAL, TWIN
from npuseal.conformance.comparison import compare
from npuseal.conformance.links import Qualification
from npuseal.conformance.qualification import check_results, check_state, reference_vectors
from npuseal.conformance.user_vectors import Vectors
from npuseal.devices.device import place_of
from npuseal.errors import RefusedError
from npuseal.execution import vendor
from npuseal.execution.settings import VIRTUAL
from npuseal.findings import OTHER_ARITHMETIC
from npuseal.nbg import parse


@dataclass(frozen=True)
class Ran:
    vectors: Vectors
    qualification: Qualification
    observed: bytes = b""
    records: dict[str, object] = field(default_factory=dict)


def run_vectors(build: Build, given: Vectors, samples: bytes) -> Ran:
    """The `samples` are held to the same as the vectors, and leave no trace but their number."""
    graph, context, made = build.graph, build.context, build.record(NbgRecord, "nbg.json")
    reference = Reference(graph, build.arithmetic) if build.arithmetic else None
    vectors = reference_vectors(reference, given, samples) if reference else given
    tried = len(samples) // graph.frame_bytes(graph.inputs) if reference else 0
    names, unmodelled = (
        vectors.names[: len(vectors.names) - tried],
        build.arithmetic.unmodelled if build.arithmetic else None,
    )
    nbgs = {name: data for name in written(build, ("graph.nb", ORIGINAL, TWIN)) if (data := build.read(name))}
    is_virtual = build.options.device == VIRTUAL
    reason = is_virtual and vendor.simulator_obstacle(
        parse(nbgs["graph.nb"], "graph.nb"), build.target, has_twin=TWIN in nbgs
    )
    if reason := reason or ("" if names else f"the contract has no vectors in graphs/{graph.name}/vectors"):
        return Ran(
            vectors.first(len(names)), Qualification(ran_on=None, reason=reason, vectors=names, unmodelled=unmodelled)
        )
    libraries = build.programs.running_libraries
    if build.runtime == "timvx":
        context.require_runnable(build.target, has_sdk=bool(libraries))
    device = vendor.LoggingDevice(context.device(build.target), build.path("logs"))
    members = {**nbgs, "bin/run": build.checked_binary("run"), **libraries}
    limits = context.limits(graph, len(vectors.names))

    def run(mode: str, inputs: bytes, size: int) -> bytes:
        return vendor.run_runner(device, vendor.runner_task(members, mode, limits, inputs), size, "state").stdout

    try:
        observed = vendor.run_vectors(device, graph, members, limits, vectors.inputs, "qualify")
    except vendor.UnknownChipError as error:
        if made.origin != "imported":  # the simulator compiled it, so it could have run it
            raise RefusedError(error.message) from None
        return Ran(vectors.first(len(names)), Qualification(ran_on=None, reason=error.message, vectors=names))
    inner: tuple[str, ...] = ()
    with _naming_the_way_out(build):
        if reference and made.origin != "imported":  # a probe says nothing of an NBG that was compiled elsewhere
            checked = check_results(reference, vectors, observed, lambda: build.prober)
            vectors, inner = replace(vectors, expected=checked.expected), checked.inner
        allowed = graph.replace(tolerance=0) if unmodelled == () else graph
        vendor.require_agreement(device.device, allowed, vectors.expected, observed, vectors.names)
    vectors, observed = vectors.first(len(names)), observed[: len(names) * graph.frame_bytes(graph.outputs)]
    profile = build.record(Profile, "profile.json") if build.plan and build.read("profile.json") else None
    qualification = Qualification(
        ran_on=place_of(device.device),
        nbg="twin" if TWIN in nbgs else "original" if ORIGINAL in nbgs else "shipped",
        vectors=names,
        comparison=compare(allowed, vectors.expected, observed),
        samples=tried,
        are_engines_known=not (profile and unmodelled and build.target.arithmetic) or profile.is_matched,
        unmodelled=unmodelled,
        inner=inner,
        state_frames=check_state(graph, vectors, run, reference) if graph.state else 0,
    )
    return Ran(vectors, qualification, observed, device.records | (build.prober.compiler.records if inner else {}))


@contextlib.contextmanager
def _naming_the_way_out(build: Build) -> Iterator[None]:
    try:
        yield
    except vendor.WrongResultsError as error:
        if build.arithmetic and build.arithmetic.chip and (build.options.nbg or not build.prober.is_virtual):
            error.hint = (
                "Another compiler may choose other kernels, which round otherwise. If the product can bear that, "
                f"accept={OTHER_ARITHMETIC} holds it to the ideal result instead, within tolerance=N."
            )
        raise
