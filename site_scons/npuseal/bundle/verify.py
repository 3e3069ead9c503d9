"""Repeat every static check of a build from the bundle's bytes, under the verifier's target and policies.

`verify_shipped` is the one list of checks on what reaches a device: `verify`, `approve`, `publish`, `audit` and
`rollback` all run it. `verify` adds those on the members that stay out of an image.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from npuseal import policy
from npuseal.backend.chip.reference import check_arithmetic
from npuseal.backend.equivalence import check_plan
from npuseal.bundle.archive import ALTERED
from npuseal.bundle.libraries import TIM_VX, check_library, sealed_target
from npuseal.bundle.manifest import NbgFacts
from npuseal.bundle.members import ORIGINAL, TWIN, binaries_of, header_of, packages_of, role_of
from npuseal.bundle.provenance import RECORDS, check_records
from npuseal.bundle.seal import Bundle
from npuseal.conformance.comparison import compare
from npuseal.conformance.links import recompute
from npuseal.conformance.results import Unjudged, findings_in
from npuseal.errors import InputError, RefusedError
from npuseal.nbg import Nbg
from npuseal.nbg.contract import check_import, check_nbg
from npuseal.nbg.relocation import read_program
from npuseal.nbg.repack import require_same_program
from npuseal.policy.elf import parse_elf
from npuseal.targets.runtimes import RUNTIMES
from npuseal.targets.target import Target


@dataclass(frozen=True)
class Verified:
    """Only `verify` makes one. It holds the very bytes that were checked."""

    bundle: Bundle
    target: Target
    nbg: Nbg
    reports: Mapping[str, policy.Report]  # of each binary that is there
    policies: Mapping[str, policy.Policy]  # for each binary that was sealed
    not_checked: tuple[str, ...] = ()  # such as rules that are newer than the bundle's format
    newer_rules: tuple[str, ...] = ()  # that it passes, and was not sealed under


def verify(
    bundle: Bundle, target: Target, policy_named: Callable[[str], policy.Policy], *, is_own: bool = False
) -> Verified:
    """`is_own` is for the build that wrote the sealed policy reports itself, and need not write them again."""
    _check_origin(bundle, target)  # before all else, as it decides which members there are
    _check_members(bundle)
    verified = verify_shipped(bundle, target, policy_named, is_own=is_own)
    _check_host_nbgs(bundle, target)
    _check_qualification(bundle)
    unchecked = _check_vectors(bundle)
    check_records(bundle)
    return replace(verified, not_checked=(*verified.not_checked, *unchecked))


def verify_shipped(
    bundle: Bundle, target: Target, policy_named: Callable[[str], policy.Policy], *, is_own: bool = False
) -> Verified:
    """For a whole bundle, or for as much of one as an image holds."""
    manifest, graph, source = bundle.manifest, bundle.graph, bundle.source
    _check_origin(bundle, target)
    binaries = {kind: member for kind, member in binaries_of(manifest.graph).items() if member in manifest.files}
    today = {kind: policy_named(RUNTIMES[manifest.runtime].policy(kind)) for kind in binaries}
    policies = {kind: rules.for_format(manifest.format) for kind, rules in today.items()}
    with _refusing():
        if manifest.origin == "imported":
            check_import(manifest.files["graph.nb"], f"{source}: graph.nb", graph, target)
        nbg = check_nbg(bundle.member("graph.nb"), f"{source}: graph.nb", graph, target, manifest.origin)
        if (graph.name, NbgFacts.of(nbg, manifest.files["graph.nb"])) != (manifest.graph, manifest.nbg):
            raise RefusedError(f"{source}: the manifest does not describe this graph and NBG", ALTERED)
        if manifest.repack and read_program(bundle.member("graph.nb")).digest != manifest.repack.program:
            raise RefusedError(f"{source}: graph.nb does not give the NPU what the vendor's NBG did", ALTERED)
        if manifest.format > 1 and bundle.plan:  # an image holds none
            check_plan(bundle.plan, graph, f"{source}: plan.json")
        if bundle.arithmetic:
            check_arithmetic(graph, bundle.arithmetic, f"{source}: arithmetic.json")
        for name in _libraries(bundle).intersection(bundle.members):
            check_library(name.removeprefix("lib/"), bundle.member(name), f"{source}: {name}", target)
        target = sealed_target(bundle.members, source, target)
        there = [kind for kind, member in binaries.items() if member in bundle.members]
        reports = {kind: _check_binary(bundle, target, kind, policies[kind], is_own=is_own) for kind in there}
        newer = [f"{rule} on {binaries[kind]}" for kind in there for rule in _newer(bundle, kind, policies[kind])]
    not_checked = [
        f"the rule {rule} on {binaries[kind]}, which is not for bundles of format {manifest.format}"
        for kind in there
        for rule in today[kind].rule_ids
        if rule not in policies[kind].rule_ids
    ]
    return Verified(bundle, target, nbg, reports, policies, tuple(not_checked), tuple(newer))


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


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """The bundle was read, so what cannot be read inside it is refused."""
    try:
        yield
    except InputError as error:
        raise RefusedError(error.message, ALTERED) from None


def _check_origin(bundle: Bundle, target: Target) -> None:
    manifest, source = bundle.manifest, bundle.source
    if manifest.origin not in target.origins:
        accepted = f"the target {target.name} accepts {', '.join(target.origins)}"
        raise RefusedError(f"{source}: its NBG's origin is {manifest.origin}, and {accepted}")
    if manifest.repack and manifest.origin != "simulator":
        raise RefusedError(f"{source}: only the simulator's NBG is ever repacked", ALTERED)
    if manifest.qualification.ran_on == "simulator" and "simulator" not in target.origins:
        found = f"it was qualified on the simulator, which the target {target.name} does not accept"
        raise RefusedError(f"{source}: {found}")
    if bundle.graph.is_contract and manifest.origin != "imported":
        found = f"its origin is {manifest.origin}, but a bare contract cannot be compiled"
        raise RefusedError(f"{source}: {found}", ALTERED)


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
    optional = {"arithmetic.json", *(["profile.json"] if bundle.manifest.origin == "simulator" else [])}
    names |= optional.intersection(bundle.members) if bundle.manifest.format > 1 else set()
    names |= {ORIGINAL} if bundle.manifest.repack else set()
    names |= {TWIN} if bundle.manifest.qualification.nbg == "twin" else set()
    for name, member in binaries_of(bundle.manifest.graph).items():
        if name != "compile" or bundle.manifest.origin != "imported":
            names |= {member, f"policy/{name}.json"}
    return names


def _sealed_report(bundle: Bundle, kind: str) -> policy.Report | None:
    """None in an image, where they are not published."""
    return bundle.record(policy.Report, name) if (name := f"policy/{kind}.json") in bundle.members else None


def _newer(bundle: Bundle, kind: str, rules: policy.Policy) -> list[str]:
    sealed = _sealed_report(bundle, kind)
    return [rule for rule in rules.rule_ids if sealed and rule not in {each.rule for each in sealed.results}]


def _check_binary(bundle: Bundle, target: Target, kind: str, rules: policy.Policy, *, is_own: bool) -> policy.Report:
    member, sealed = binaries_of(bundle.manifest.graph)[kind], _sealed_report(bundle, kind)
    passed = (bundle.manifest.files[member], rules.digest, "pass")
    if is_own and sealed and (sealed.binary_sha256, sealed.policy_sha256, sealed.verdict) == passed:
        return sealed
    report = policy.check(rules, subject_of(bundle, member, target))
    try:
        report.require_pass(f"{bundle.source}: {member}")
    except RefusedError as error:
        if newer := [each.rule for each in report.results if each.failed and each.rule in _newer(bundle, kind, rules)]:
            error.message += f"\n  The policy that it was sealed under had no rule {', '.join(newer)}."
            error.hint += f"\nBuild the bundle again, or waive that in policy/{rules.name}.toml."
        raise
    if sealed and (sealed.binary_sha256, sealed.verdict) != (report.binary_sha256, "pass"):
        raise RefusedError(f"{bundle.source}: policy/{kind}.json is no pass for this binary", ALTERED)
    return report


def _check_host_nbgs(bundle: Bundle, target: Target) -> None:
    """Those that stay out of an image."""
    with _refusing():
        for name in {ORIGINAL, TWIN}.intersection(bundle.members):
            check_nbg(bundle.member(name), f"{bundle.source}: {name}", bundle.graph, target, is_shipped=False)
    if bundle.manifest.repack:
        require_same_program(bundle.member(ORIGINAL), bundle.member("graph.nb"), bundle.source)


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
    unaccepted = [each.finding for each in findings_in(bundle.results) if each.finding not in bundle.manifest.accepted]
    if unaccepted and bundle.manifest.format > 2:  # `approve` asks about those of earlier formats
        raise RefusedError(f"{bundle.source}: it has the finding {unaccepted[0]}, which was not accepted", ALTERED)


def _check_vectors(bundle: Bundle) -> list[str]:
    """The sealed rules must give the sealed outputs. Returns why that could not be checked, if it could not."""
    inputs, expected = (bundle.member(f"vectors/{name}.bin") for name in ("inputs", "expected"))
    found = recompute(bundle.graph, bundle.arithmetic, inputs, expected)
    if isinstance(found, Unjudged):
        return [f"that its vectors' outputs follow from its graph: {found.why}"]
    if not found.passed:
        raise RefusedError(f"{bundle.source}: its vectors do not follow from its graph: {found.describe()}", ALTERED)
    return []
