"""The seven static gates: functions from what was found to what may be concluded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from npuseal.schema import Model
from npuseal.sdk.closure import GraphPath, nearest
from npuseal.sdk.components import reads_profile
from npuseal.sdk.inventory import HEADERS, PROFILE_VARIABLE, SIMULATOR_VARIABLE, Component, Inventory, Words
from npuseal.sdk.review import PackageReview, PackageSource, enclosing
from npuseal.targets.target import Target

COMPILE_GATE = "fixed Conv compile"
GATES = (
    *("provenance", "archive integrity", "exact profile", "profile parser"),
    *("SDK version", "NBG consumer", "ABI and ownership", COMPILE_GATE),
)
Status = Literal["pass", "fail", "blocked"]  # blocked: it waits for another gate
Judgement = tuple[Status, list[str]]


class Gate(Model):
    name: str
    status: Status
    findings: tuple[str, ...]


@dataclass(frozen=True)
class Case:
    inventory: Inventory
    graph_path: GraphPath | None
    target: Target
    source: PackageSource
    review: PackageReview | None

    @property
    def libraries(self) -> dict[str, Component]:
        return {path: self.inventory.components[path] for path in (self.graph_path.paths if self.graph_path else ())}

    @property
    def parsers(self) -> dict[str, Component]:
        return {path: each for path, each in self.inventory.components.items() if PROFILE_VARIABLE in each.reads}

    @property
    def profile(self) -> str | None:
        matching = sorted(path for path, words in self.inventory.profiles.items() if words.match(self.target.chip))
        return self._nearest([path for path in matching if self.is_reviewed(path)] or matching)

    @property
    def headers(self) -> dict[str, str | None]:
        names = HEADERS[self.libraries[self.graph_path.head].role] if self.graph_path else ()
        found = self.inventory.headers
        return {name: self._nearest([path for path in found if f"/{path}".endswith(f"/{name}")]) for name in names}

    @property
    def licence(self) -> str | None:
        return self.review.licence if self.review else self._nearest(self.inventory.licences)

    @property
    def used(self) -> list[str]:
        """The files that a verdict rests on."""
        return sorted(filter(None, {*self.libraries, self.profile, *self.headers.values(), self.licence}))

    @property
    def levels(self) -> list[str]:
        """The archives around them."""
        return sorted({archive for path in self.used for archive in enclosing(path)})

    def is_reviewed(self, path: str) -> bool:
        return self.review is not None and path in self.review.files

    def _nearest(self, paths: Iterable[str]) -> str | None:
        return nearest(sorted(paths), self.graph_path.head if self.graph_path else "", "")


def judge(case: Case) -> tuple[Gate, ...]:
    checks = (_provenance, _integrity, _profile, _parser, _version, _consumer, _ownership)
    judgements = [check(case) for check in checks]
    if all(status == "pass" for status, _ in judgements):
        judgements.append(("blocked", ["not tried: `npuseal sdk compile` is a separate step"]))
    else:
        judgements.append(("blocked", ["not tried: the seven gates above must pass first"]))
    return tuple(
        Gate(name=name, status=status, findings=tuple(findings))
        for name, (status, findings) in zip(GATES, judgements, strict=True)
    )


def request(target: Target) -> str:
    """The package to ask the vendor for."""
    least = target.host_compiler
    return (
        f"An x86-64 Linux no-kernel SDK for {target.chip.name}, all of one release: SDK {least.sdk} or later, "
        f"ovxlib {least.ovxlib} or later, and VIPLite {least.viplite} or later if it is used. Its graph-to-NBG "
        f"libraries must themselves read {PROFILE_VARIABLE}, and write NBG version "
        f"{' or '.join(f'{version:#010x}' for version in target.nbg_versions)}. With it: libtim-vx.so, its headers "
        f"and every library that it needs; the .config with {Words.of(target.chip).describe()}; the licence; "
        "the SHA-256 of each archive; and a statement of the compiler's input, output, errors and partial output."
    )


def _unless(faults: Iterable[str], otherwise: str) -> Judgement:
    return ("fail", found) if (found := list(faults)) else ("pass", [otherwise])


def _names(paths: Iterable[str]) -> str:
    names = sorted({path.rpartition("/")[2] for path in paths})
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _provenance(case: Case) -> Judgement:
    def faults() -> Iterator[str]:
        if not (case.source.location.strip() and case.source.date):
            yield "the source and the date are not both recorded (--source, --date)"
        if not case.review:
            yield "no contract pins the hashes (--draft-contract, then --contract)"
        elif loose := [path for path in case.levels if not case.is_reviewed(path)]:
            yield f"the contract does not pin the inner archives {_names(loose)}"

    return _unless(faults(), f"from {case.source.location} on {case.source.date}; pinned at every level")


def _integrity(case: Case) -> Judgement:
    """What is unsound was refused as it was read. That leaves what could not be read."""
    unread, excused = case.inventory.unread, case.review.unread if case.review else ()
    faults = [
        f"{path or 'the package'} is packed with {kind}, which npuseal cannot read"
        for path, kind in unread.items()
        if path not in excused
    ]
    note = f"; {len(unread)} left unread, as the contract allows" if unread else ""
    return _unless(
        faults[:10], f"structure, digests and names are sound (archives: {len(case.inventory.archives)}{note})"
    )


def _profile(case: Case) -> Judgement:
    if case.profile:
        return "pass", [case.profile]
    found = f"none of the {count} matches" if (count := len(case.inventory.profiles)) else "there is no .config with"
    return "fail", [f"{found} {Words.of(case.target.chip).describe()}"]


def _parser(case: Case) -> Judgement:
    if not case.parsers:
        return "fail", [f"no component reads {PROFILE_VARIABLE}"]
    if not any(map(reads_profile, case.parsers.values())):
        return "pass", [f"limited: only shader compilers read {PROFILE_VARIABLE}: {_names(case.parsers)}"]
    return "pass", [f"{PROFILE_VARIABLE} is read by {_names(case.parsers)}"]


def _number(version: str) -> tuple[int, ...]:
    parts = tuple(map(int, version.partition(":")[0].split(".")))
    return parts + (0,) * (5 - len(parts))


def _version(case: Case) -> Judgement:
    """A package's other components may be of any age; a parser elsewhere never vouches for the graph path."""
    components, least = case.libraries | case.parsers, case.target.host_compiler
    minimums = {"sdk": ("SDK", least.sdk), "ovxlib": ("ovxlib", least.ovxlib)}
    if any(each.role == "viplite" or "viplite" in each.versions for each in case.libraries.values()):
        minimums["viplite"] = ("VIPLite", least.viplite)
    faults, seen = [], []
    for kind, (label, minimum) in minimums.items():
        if not any(kind in each.versions for each in case.libraries.values()):
            faults.append(f"the graph path has no {label} version marker")
        versions = sorted({version for each in components.values() for version in each.versions.get(kind, ())})
        seen += [f"{label} {version}" for version in versions]
        for version in versions:
            if _number(version) < _number(minimum):
                holders = _names(path for path, each in components.items() if version in each.versions.get(kind, ()))
                faults.append(f"{label} {version} is older than {minimum}: {holders}")
        if len({_number(version)[:3] for version in versions}) > 1:
            faults.append(f"not one release family: {label} {' and '.join(versions)}")
    return _unless(faults, ", ".join(seen))


def _consumer(case: Case) -> Judgement:
    if not case.graph_path:
        return "fail", ["no library turns a graph into an NBG: there is no TIM-VX, ovxlib or OpenVX"]
    head = _names([case.graph_path.head])
    if readers := [path for path, each in case.libraries.items() if reads_profile(each)]:
        return "pass", [f"the graph path from {head} reads {PROFILE_VARIABLE} in {_names(readers)}"]
    findings = [f"the graph path from {head} does not read {PROFILE_VARIABLE}"]
    for path, each in case.libraries.items():
        if SIMULATOR_VARIABLE in each.reads:
            versions = "".join(f", SDK {version}" for version in each.versions.get("sdk", ()))
            findings.append(f"it reads {SIMULATOR_VARIABLE} in {_names([path])}{versions}")
    if not case.parsers and len(findings) == 1:
        return "blocked", ["there is no profile parser to look for on the graph path"]
    return "fail", findings


def _abi_faults(case: Case) -> Iterator[str]:
    if not case.graph_path:
        yield "there is no graph path"
    elif case.graph_path.missing:
        yield f"the dependency closure lacks {', '.join(case.graph_path.missing)}"
    for path, each in case.libraries.items():
        if each.problem:
            yield f"what {_names([path])} needs is unknown: {each.problem}"
    if absent := [name for name, path in case.headers.items() if not path]:
        yield f"the headers lack {', '.join(absent)}"


def _ownership(case: Case) -> Judgement:
    def faults() -> Iterator[str]:
        yield from _abi_faults(case)
        if not case.licence:
            yield "the contract names no licence" if case.review else "there is no licence"
        if not case.review:
            yield "no contract pins the closure, or says how the compiler behaves"
            return
        if loose := [path for path in case.used if not case.is_reviewed(path)]:
            yield f"the contract does not pin {_names(loose)}"
        if blank := [key for key, text in case.review.interface if not text.strip()]:
            yield f"the contract's [interface] says nothing of {', '.join(blank)}"

    locks = len(case.review.code) if case.review else 0
    finding = f"headers, licence and closure are pinned (libraries: {len(case.libraries)}, code ranges: {locks})"
    return _unless(faults(), finding)
