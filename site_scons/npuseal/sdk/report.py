"""Evidence, as people read it."""

import textwrap

from npuseal.sdk.evidence import Evidence
from npuseal.sdk.inventory import Component
from npuseal.text import format_facts, printable

ENDINGS = {
    "statically qualified": "None of it has been run. `npuseal sdk compile` tries the last gate.",
    "qualified": "`scons compiler=EVIDENCE` now compiles with it. That does not authorise a device run.",
}


def format_report(evidence: Evidence, name: str) -> str:
    inventory = evidence.inventory
    facts = {"package": inventory.package.describe(), "contract": evidence.contract_sha256 or "none"}
    if inventory.releases:
        facts["releases"] = textwrap.shorten(", ".join(sorted(set(inventory.releases.values()))), 300)
    lines = [format_facts(f"{name} for {evidence.target}: {evidence.verdict}", facts), "", "Gates"]
    for gate in evidence.gates:
        labels = [f"{gate.status:9}{gate.name}", *[""] * len(gate.findings)]
        lines += [f"  {label:29}{finding}" for label, finding in zip(labels, gate.findings, strict=False)]
    lines += ["", *_components(evidence), "", "Ledger"]
    lines += [f"  {key}: {count}" for key, count in evidence.ledger]
    if evidence.request:
        lines += ["", "Ask the vendor for", textwrap.indent(textwrap.fill(evidence.request, 110), "  ")]
    else:
        lines += ["", ENDINGS[evidence.verdict]]
    return printable("\n".join(lines))


def _components(evidence: Evidence) -> list[str]:
    on_path = evidence.graph_path.paths if evidence.graph_path else []
    components = evidence.inventory.components
    folders: dict[str, list[str]] = {}
    for path, each in sorted(components.items()):
        if each.role != "other" or each.versions or each.reads or path in on_path:
            folder, _, name = path.rpartition("/")
            folders.setdefault(folder, []).append(f"  {'*' if path in on_path else ' '} {name:22} {_describe(each)}")
    shown = sum(map(len, folders.values()))
    title = f"Components ({shown} of {len(components)} ELF files; * is on the graph path)"
    return [title, *(line for folder, rows in folders.items() for line in (f"  {folder}/", *rows))]


def _describe(component: Component) -> str:
    versions = [f"{kind} {version}" for kind, found in sorted(component.versions.items()) for version in found]
    notes = ", ".join([*versions, *(f"reads {name}" for name in component.reads)])
    return f"{component.role:16} {component.machine} {component.linkage:8} {notes}".rstrip()
