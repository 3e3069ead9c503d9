"""How two bundles differ. Neither need pass policy: that may be the very thing to explain."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from npuseal import nbg, policy
from npuseal.bundle.provenance import leaves, read_tools
from npuseal.bundle.seal import Bundle
from npuseal.nbg.layout import Type
from npuseal.schema import Bytes, canonical, sha256

Facts = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Difference:
    section: str
    item: str
    a: str | None  # None: that bundle has no such item
    b: str | None
    note: str = ""


def differences(a: Bundle, b: Bundle) -> list[Difference]:
    found = []
    for section, facts in SECTIONS.items():
        old, new = dict(facts(a)), dict(facts(b))
        for item in old | new:
            if old.get(item) != new.get(item):
                note = _changed_values(a, b, item) if facts is _constants and item in old and item in new else ""
                found.append(Difference(section, item, old.get(item), new.get(item), note))
    return found


def _manifest(bundle: Bundle) -> Facts:
    fields = bundle.manifest.model_dump(mode="json", exclude={"files", "roles"})
    fields["nbg"] |= {name: f"{fields['nbg'][name]:#010x}" for name in ("version", "product")}
    fields["qualification"]["vectors"] = ", ".join(bundle.manifest.qualification.vectors)
    return ((path, str(value)) for path, value in leaves(fields) if value is not None)


def _graph(bundle: Bundle) -> Facts:
    graph = bundle.graph
    yield from {"inputs": ", ".join(graph.inputs), "outputs": ", ".join(graph.outputs)}.items()
    yield from {"tolerance": str(graph.tolerance), "per_channel": graph.per_channel}.items()
    yield from ((f"state {x}", f"from {y}") for x, y in graph.state)
    yield from ((f"pin {name}", digest) for name, digest in graph.pins.items())


def _tensors(bundle: Bundle) -> Facts:
    for tensor in bundle.graph.tensors:
        scales = f" (sha256 {sha256(canonical(tensor.scales))[:16]}), zero point {tensor.zero_point}"
        kind = "constant " if tensor.is_constant else ""
        yield tensor.name, kind + tensor.describe() + ("" if tensor.axis is None else scales)


def _nodes(bundle: Bundle) -> Facts:
    for node in bundle.graph.nodes:
        arguments = [*node.inputs, *(f"{name}={json.dumps(value)}" for name, value in node.attributes.items())]
        yield node.name, f"{', '.join(node.outputs)} = {node.op}({', '.join(arguments)})"


def _constants(bundle: Bundle) -> Facts:
    return ((each.name, _content(each.data)) for each in bundle.graph.constants)


def _changed_values(a: Bundle, b: Bundle, name: str) -> str:
    old, new = (bundle.graph.by_name[name].codes for bundle in (a, b))
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return ""
    changed = old != new
    largest = np.abs(old[changed].astype(np.float64) - new[changed]).max(initial=0)
    return f"{np.count_nonzero(changed):,} of {old.size:,} stored values differ, by at most {largest:g}"


def _plan(bundle: Bundle) -> Facts:
    for node, steps in itertools.groupby(bundle.plan.steps if bundle.plan else (), lambda step: step.node):
        yield node, "; ".join(f"{step.kernel} {canonical(step.arguments).decode()}" for step in steps)


def _arithmetic(bundle: Bundle) -> Facts:
    units = bundle.arithmetic.units if bundle.arithmetic else ()
    return ((" with ".join(unit.nodes), unit.rule) for unit in units)


def _nbg(bundle: Bundle) -> Facts:
    data = bundle.member("graph.nb")
    names = {kind.value: f" ({kind.name.lower().replace('_', ' ')})" for kind in Type}
    for each in nbg.examine(data, f"{bundle.source}: graph.nb")[0].sections:
        yield f"section {each.type}{names.get(each.type, '')}", _content(data[each.offset : each.offset + each.size])


def _files(bundle: Bundle) -> Facts:
    return ((name, _content(bundle.member(name), digest)) for name, digest in bundle.manifest.files.items())


def _tools(bundle: Bundle) -> Facts:
    tools = read_tools(bundle)
    yield "npuseal", tools.npuseal
    for name in dict.fromkeys(each.name for each in tools.packages):
        yield name, "; ".join(f"{p.version}, sha256 {p.sha256[:16]}" for p in tools.packages if p.name == name)


def _policy(bundle: Bundle) -> Facts:
    for name, report in _reports(bundle):
        yield name, f"{report.verdict} under the policy {report.policy_sha256[:16]}"
        yield from ((f"{name}: {result.rule}", result.status) for result in report.results)


def _waivers(bundle: Bundle) -> Facts:
    for name, report in _reports(bundle):
        for result in report.results:
            if result.status == "waived":
                yield f"{name}: {result.rule}", f"{result.note} ({'; '.join(f.message for f in result.findings)})"


def _reports(bundle: Bundle) -> Iterator[tuple[str, policy.Report]]:
    for member in bundle.manifest.files:
        if member.startswith("policy/"):
            yield member.removeprefix("policy/").removesuffix(".json"), bundle.record(policy.Report, member)


def _content(data: Bytes, digest: str = "") -> str:
    return f"{len(data):,} bytes, sha256 {(digest or sha256(data))[:16]}"


SECTIONS: dict[str, Callable[[Bundle], Facts]] = {
    "manifest": _manifest,
    "graph": _graph,
    "tensors": _tensors,
    "nodes": _nodes,
    "constants": _constants,
    "plan": _plan,
    "arithmetic": _arithmetic,
    "nbg": _nbg,
    "files": _files,
    "tools": _tools,
    "policy": _policy,
    "waivers": _waivers,
}
