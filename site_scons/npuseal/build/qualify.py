"""Run a build's runner on its vectors. What cannot be run is recorded as such. What can be run must pass."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from npuseal.backend.chip.reference import Reference
from npuseal.build.build import Build
from npuseal.build.outputs import NbgRecord
from npuseal.build.stages import written
from npuseal.bundle.manifest import Qualification
from npuseal.bundle.members import ORIGINAL, TWIN
from npuseal.devices.device import place_of
from npuseal.errors import RefusedError
from npuseal.execution import vendor
from npuseal.execution.qualification import check_results, check_state, reference_vectors
from npuseal.execution.settings import VIRTUAL
from npuseal.findings import OTHER_ARITHMETIC
from npuseal.graph.user_vectors import Vectors
from npuseal.nbg import parse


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
    nbgs = {name: data for name in written(build, ("graph.nb", ORIGINAL, TWIN)) if (data := build.read(name))}
    is_virtual = build.options.device == VIRTUAL
    reason = is_virtual and vendor.simulator_obstacle(
        parse(nbgs["graph.nb"], "graph.nb"), build.target, has_twin=TWIN in nbgs
    )
    if reason := reason or ("" if names else f"the contract has no vectors in graphs/{graph.name}/vectors"):
        return Ran(vectors, Qualification(ran_on=None, reason=reason, vectors=names, unmodelled=unmodelled))
    libraries = build.programs.running_libraries
    if build.runtime == "timvx":
        context.require_runnable(build.target, has_sdk=bool(libraries))
    device = vendor.LoggingDevice(context.device(build.target), build.path("logs"))
    members = {**nbgs, "bin/run": build.checked_binary("run"), **libraries}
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
    with _naming_the_way_out(build):
        if reference and made.origin != "imported":  # a probe says nothing of an NBG that was compiled elsewhere
            checked = check_results(reference, vectors, observed, lambda: build.prober)
            vectors, inner = replace(vectors, expected=checked.expected), checked.inner
        allowed = graph.replace(tolerance=0) if unmodelled == () else graph
        comparison = vendor.require_agreement(device.device, allowed, vectors.expected, observed, names)
    qualification = Qualification(
        ran_on=place_of(device.device),
        nbg="twin" if TWIN in nbgs else "original" if ORIGINAL in nbgs else "shipped",
        vectors=names,
        comparison=comparison,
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
