"""Run a sealed or published runner."""

from collections.abc import Mapping
from pathlib import Path

import click

from npuseal.build.options import Options
from npuseal.build.vendor import Logged, qualify
from npuseal.build.workshop import Workshop
from npuseal.cli import json_option, print_facts, print_json
from npuseal.errors import InputError
from npuseal.images import open_image
from npuseal.project import Project
from npuseal.publish.audit import current_version
from npuseal.publish.shelf import DEFAULT_PREFIX, Shelf
from npuseal.schema import Bytes


@click.command()
@click.argument("subject", metavar="BUNDLE|GRAPH")
@click.argument("mode", type=click.Choice(["qualify"]))
@click.option("--image", type=click.Path(path_type=Path), metavar="DIR", help="Run GRAPH as published in this folder.")
@click.option("--prefix", default=DEFAULT_PREFIX, show_default=True, help="The folder in the image.")
@json_option
def run(subject: str, mode: str, image: Path | None, prefix: str, as_json: bool) -> None:
    """Run the sealed runner, and compare its results with the oracle's."""
    project, workshop = Project.here(), Workshop(Options())
    members: Mapping[str, Bytes]
    if image:
        if not image.is_dir():
            raise InputError(f"{image}: expected a folder", "Only a root file system in a folder can be run from.")
        with open_image(image) as tree:
            published = current_version(project, Shelf.at(tree, prefix), subject)
        manifest, graph, members = published.manifest, published.graph, published.files
    else:
        bundle = project.verified(Path(subject)).bundle
        manifest, graph, members = bundle.manifest, bundle.graph, bundle.members
    device = workshop.device(project.target(manifest.target), image)
    names = manifest.qualification.vectors
    logged = Logged(device, project.root / "build" / "logs")
    _, comparison = qualify(logged, graph, members, names, workshop.limits(graph, len(names)))
    if as_json:
        print_json({"verdict": "pass", "mode": mode, "comparison": comparison.model_dump()})
    else:
        print_facts(f"{graph.name} passed on {device.description}, not on hardware", {mode: comparison.describe()})
