"""Approve a bundle."""

from collections.abc import Sequence

from npuseal.bundle.verify import Verified
from npuseal.project import Project
from npuseal.trust.evidence import Evidence, require_evidence


def approval_grounds(project: Project, verified: Verified, evidence: Sequence[Evidence]) -> str:
    """`require_evidence`, with the pin from this project's own copy of the graph."""
    manifest, pin = verified.bundle.manifest, None
    if manifest.origin == "imported" and manifest.graph in project.graphs():
        from npuseal.frontends.yaml.load import load_graph

        pin = load_graph(project, manifest.graph).pins.get(manifest.target)
    return require_evidence(verified, evidence, pin)
