"""Repeat every static check of a build from the bundle's bytes, under the verifier's target and policies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from npuseal import policy
from npuseal.backend.chip.reference import check_arithmetic
from npuseal.backend.equivalence import check_plan
from npuseal.bundle.archive import ALTERED
from npuseal.bundle.libraries import TIM_VX, check_library, sealed_target
from npuseal.bundle.manifest import NbgFacts
from npuseal.bundle.members import binaries_of, header_of, packages_of, policy_of, role_of
from npuseal.bundle.provenance import RECORDS, check_records
from npuseal.bundle.seal import Bundle
from npuseal.errors import InputError, RefusedError
from npuseal.graph.comparison import compare
from npuseal.nbg import Nbg
from npuseal.nbg.contract import check_import, check_nbg
from npuseal.policy.elf import parse_elf
from npuseal.targets.target import Target


@dataclass(frozen=True)
class Verified:
    """Only `verify` makes one. It holds the very bytes that were checked."""

    bundle: Bundle
    target: Target
    nbg: Nbg
    reports: Mapping[str, policy.Report]


def verify(
    bundle: Bundle, target: Target, policy_named: Callable[[str], policy.Policy], *, is_own: bool = False
) -> Verified:
    """`is_own` is for the build that wrote the sealed policy reports itself, and need not write them again."""
    manifest, graph, source = bundle.manifest, bundle.graph, bundle.source
    if manifest.origin not in target.origins:
        accepted = f"the target {target.name} accepts {', '.join(target.origins)}"
        raise RefusedError(f"{source}: its NBG's origin is {manifest.origin}, and {accepted}")
    if manifest.qualification.ran_on == "simulator" and "simulator" not in target.origins:
        raise RefusedError(
            f"{source}: it was qualified on the simulator, which the target {target.name} does not accept"
        )
    if graph.is_contract and manifest.origin != "imported":
        raise RefusedError(
            f"{source}: its origin is {manifest.origin}, but a bare contract cannot be compiled", ALTERED
        )
    _check_members(bundle)
    policies = {
        name: policy_named(policy_of(name, manifest.runtime)).for_format(manifest.format)
        for name, member in binaries_of(bundle.manifest.graph).items()
        if member in bundle.members
    }
    try:
        if manifest.origin == "imported":
            check_import(manifest.files["graph.nb"], f"{source}: graph.nb", graph, target)
        nbg = check_nbg(bundle.member("graph.nb"), f"{source}: graph.nb", graph, target, manifest.origin)
        if (graph.name, NbgFacts.of(nbg, manifest.files["graph.nb"])) != (manifest.graph, manifest.nbg):
            raise RefusedError(f"{source}: the manifest does not describe this graph and NBG", ALTERED)
        if bundle.plan and manifest.format > 1:
            check_plan(bundle.plan, graph, f"{source}: plan.json")
        if bundle.arithmetic:
            check_arithmetic(graph, bundle.arithmetic, f"{source}: arithmetic.json")
        for name in _libraries(bundle):
            check_library(name.removeprefix("lib/"), bundle.member(name), f"{source}: {name}", target)
        target = sealed_target(bundle.members, source, target)
        reports = {name: _check_binary(bundle, target, name, rules, is_own=is_own) for name, rules in policies.items()}
    except InputError as error:  # the bundle was read; what is inside it is refused
        raise RefusedError(error.message, ALTERED) from None
    _check_qualification(bundle)
    check_records(bundle)
    return Verified(bundle, target, nbg, reports)


def subject_of(bundle: Bundle, member: str, target: Target) -> policy.Subject:
    """A sealed binary, with all that was sealed for policy to hold it against."""
    return policy.Subject(
        parse_elf(bundle.member(member), f"{bundle.source}: {member}"),
        sealed_target(bundle.members, bundle.source, target),
        bundle.graph,
        bundle.member("graph.nb"),
        sealed_plan=bundle.plan,
        sealed_tables=bundle.tables,
        sealed_arithmetic=bundle.arithmetic,
    )


def _check_members(bundle: Bundle) -> None:
    manifest, source = bundle.manifest, bundle.source
    if set(bundle.members) != (expected := _expected_members(bundle)):
        names = ", ".join(sorted(expected.symmetric_difference(bundle.members)))
        raise RefusedError(f"{source}: these files are missing, or have no place in a bundle: {names}", ALTERED)
    if miscast := [name for name in manifest.files if manifest.role(name) != role_of(name, manifest.graph)]:
        raise RefusedError(f"{source}: {miscast[0]} cannot have the role {manifest.role(miscast[0])}", ALTERED)


def _libraries(bundle: Bundle) -> set[str]:
    if bundle.manifest.linked_against == "interface":
        return set()
    return {f"lib/{TIM_VX}", *(name for name in bundle.members if name.startswith("lib/"))}


def _expected_members(bundle: Bundle) -> set[str]:
    names = {"manifest.json", "SHA256SUMS", "graph.nb", "graph.json", "constants.bin", *RECORDS}
    names |= {"vectors/inputs.bin", "vectors/expected.bin", header_of(bundle.manifest.graph), *_libraries(bundle)}
    if bundle.manifest.format > 1:
        names |= set(packages_of(bundle.manifest.graph).values())
    if bundle.manifest.qualification.ran_on:
        names.add("vectors/observed.bin")
    if bundle.manifest.format > 1 and bundle.manifest.origin != "imported":
        names |= {"plan.json", "plan.bin", "arithmetic.json"}
        names |= {"profile.json"} if bundle.manifest.origin == "simulator" else set()
    for name, member in binaries_of(bundle.manifest.graph).items():
        if name != "compile" or bundle.manifest.origin != "imported":
            names |= {member, f"policy/{name}.json"}
    return names


def _check_binary(bundle: Bundle, target: Target, name: str, rules: policy.Policy, *, is_own: bool) -> policy.Report:
    member = binaries_of(bundle.manifest.graph)[name]
    source = f"{bundle.source}: {member}"
    sealed = bundle.record(policy.Report, f"policy/{name}.json")
    passed = (bundle.manifest.files[member], rules.digest, "pass")
    if is_own and (sealed.binary_sha256, sealed.policy_sha256, sealed.verdict) == passed:
        return sealed
    report = policy.check(rules, subject_of(bundle, member, target))
    report.require_pass(source)
    if (sealed.binary_sha256, sealed.verdict) != (report.binary_sha256, "pass"):
        raise RefusedError(f"{bundle.source}: policy/{name}.json is no pass for this binary", ALTERED)
    return report


def _check_qualification(bundle: Bundle) -> None:
    """The sealed outputs must bear out what the manifest says of them."""
    graph, claim = bundle.graph, bundle.manifest.qualification
    sizes = {"inputs": graph.frame_bytes(graph.inputs), "expected": graph.frame_bytes(graph.outputs)}
    sizes |= {"observed": sizes["expected"]} if claim.ran_on else {}
    vectors = {name: bundle.member(f"vectors/{name}.bin") for name in sizes}
    if any(len(vectors[name]) != size * len(claim.vectors) for name, size in sizes.items()):
        raise RefusedError(f"{bundle.source}: its test vectors do not fit its graph", ALTERED)
    if bundle.arithmetic and not bundle.arithmetic.unmodelled:
        graph = graph.replace(tolerance=0)
    if claim.ran_on and claim.unmodelled != (bundle.arithmetic and bundle.arithmetic.unmodelled):
        raise RefusedError(f"{bundle.source}: the manifest does not describe arithmetic.json", ALTERED)
    if bool(claim.state_frames) != bool(claim.ran_on and graph.state):
        raise RefusedError(f"{bundle.source}: the manifest does not describe its graph's state", ALTERED)
    if bundle.profile and not bundle.profile.fits(graph):
        raise RefusedError(f"{bundle.source}: profile.json names nodes that its graph does not have", ALTERED)
    found = compare(graph, vectors["expected"], vectors["observed"]) if claim.ran_on and claim.vectors else None
    if found != claim.comparison or (claim.ran_on and not (found and found.passed)):
        raise RefusedError(f"{bundle.source}: its test vectors do not show a passed qualification", ALTERED)
