"""Fill the template. Every value is escaped, and the page's own policy forbids whatever might slip through."""

import base64
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from npuseal import __version__
from npuseal.report import drawing, figures
from npuseal.report.caveats import caveats
from npuseal.report.review import Refused, Review
from npuseal.report.words import count
from npuseal.text import printable

TEMPLATES = Path(__file__).parent / "templates"


def page(found: Review | Refused) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=count, number="{:,}".format, decimal="{:,.1f}".format, percent="{:.3f}%".format)
    style = (TEMPLATES / "page.css").read_text(encoding="utf-8")
    common = {
        "style": style,
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        "version": __version__,
        "bundle": found.bundle,
        "manifest": found.bundle.manifest,
    }
    if isinstance(found, Refused):
        return environment.get_template("refused.html.j2").render(common, error=found.error)
    return environment.get_template("verified.html.j2").render(common | _contents(found))


def _contents(review: Review) -> dict[str, Any]:
    verified, graph = review.verified, review.bundle.graph
    statuses = Counter(result.status for report in verified.reports.values() for result in report.results)
    is_proven = "qualify" in review.passed_on_hardware and not statuses["waived"]
    return {
        "review": review,
        "tone": "bad" if review.gave_wrong_values else "warn" if review.obstacle else "good" if is_proven else "plain",
        "target": verified.target,
        "caveats": caveats(review),
        "graph": graph,
        "drawing": drawing.draw(graph),
        "box_height": drawing.HEIGHT,
        "ports": {"Inputs": graph.select(graph.inputs), "Outputs": graph.select(graph.outputs)},
        "operations": Counter(node.op for node in graph.nodes).most_common(),
        "nbg": verified.nbg,
        "spans": figures.byte_map(verified.nbg),
        "kinds": [*figures.KINDS, "other"],
        "policies": verified.reports,
        "statuses": statuses,
        "rules": figures.rule_rows(verified),
        "errors": figures.errors(review.bundle),
        "timings": list(figures.timings(review.evidence)),
        "runs": review.evidence[::-1],
    }


def _visible(value: object) -> object:
    """Escaping leaves in the characters that hide or reorder text. Markup, a subclass, is the template's own."""
    return printable(value) if type(value) is str else value
