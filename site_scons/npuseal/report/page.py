"""Fill the template. Every value is escaped, and the page's own policy forbids whatever might slip through."""

import base64
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from npuseal import __version__, files
from npuseal.analysis.costs import costs_of
from npuseal.analysis.tables import short_name
from npuseal.conformance.evaluation import decibels
from npuseal.errors import InputError, RefusedError
from npuseal.project import Project
from npuseal.report import charts, drawing, figures
from npuseal.report.caveats import caveats
from npuseal.report.review import Refused, Review, review
from npuseal.text import count, printable

TEMPLATES = Path(__file__).parent / "templates"


def write_report(project: Project, bundle: Path, output: Path) -> Review:
    """Write a bundle's page. For a bundle that fails `verify`, the page says so, and `RefusedError` is then raised."""
    if output.exists() and not output.is_file():
        raise InputError(f"{output}: expected a file for the page, found a folder or device", "Try -o report.html.")
    if output.exists() and output.stat().st_size and not _is_page(output):
        raise InputError(f"{output}: the page would replace a file that is no page", "Try -o report.html.")
    found = review(project, bundle)
    files.write(output, page(found).encode())
    if isinstance(found, Refused):
        raise RefusedError(found.error.message, f"{found.error.hint}\nWrote {output}, which says so.".lstrip())
    return found


def _is_page(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(14).lower() == b"<!doctype html"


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
    environment.filters.update(decibels=decibels, short=short_name)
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


def _contents(found: Review) -> dict[str, Any]:
    verified, graph = found.verified, found.bundle.graph
    statuses = Counter(result.status for report in verified.reports.values() for result in report.results)
    is_proven = "qualify" in found.passed_on_hardware and not statuses["waived"]
    costs = costs_of(found.bundle) if found.bundle.profile else None
    return {
        "review": found,
        "tone": "bad" if found.gave_wrong_values else "warn" if found.obstacle else "good" if is_proven else "plain",
        "target": verified.target,
        "caveats": caveats(found),
        "graph": graph,
        "drawing": drawing.draw(graph),
        "box_height": drawing.HEIGHT,
        "listing": drawing.listing(graph),
        "max_listed": drawing.MAX_LISTED,
        "evaluation": found.evaluation,
        "error_chart": found.evaluation and charts.error_chart(found.evaluation),
        "choices_chart": graph.source and graph.source.choices and charts.choices_chart(graph.source.choices),
        "costs": costs,
        "cycles_chart": costs and charts.cycles_chart(costs),
        "ports": {"Inputs": graph.select(graph.inputs), "Outputs": graph.select(graph.outputs)},
        "operations": Counter(node.op for node in graph.nodes).most_common(),
        "nbg": verified.nbg,
        "spans": figures.byte_map(verified.nbg),
        "kinds": [*figures.KINDS, "other"],
        "policies": verified.reports,
        "statuses": statuses,
        "rules": figures.rule_rows(verified),
        "errors": figures.errors(found.bundle),
        "timings": list(figures.timings(found.evidence)),
        "runs": found.evidence[::-1],
    }


def _visible(value: object) -> object:
    """Escaping leaves in the characters that hide or reorder text. Markup, a subclass, is the template's own."""
    return printable(value) if type(value) is str else value
