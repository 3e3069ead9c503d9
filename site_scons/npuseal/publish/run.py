"""Run a graph as it is published, with the image's own libraries."""

import posixpath
from pathlib import Path

from npuseal.errors import InputError
from npuseal.execution.modes import Runnable
from npuseal.execution.run import Ran, Replayed, RunRequest, run
from npuseal.images import open_image
from npuseal.project import Project
from npuseal.publish.audit import current_version
from npuseal.publish.prefix import InstallPrefix


def run_published(project: Project, image: Path, prefix: str, graph: str, request: RunRequest) -> Ran | Replayed:
    """Check the graph's current version and run it on the virtual device. The evidence is kept in the project."""
    if request.is_live:
        raise InputError("--image runs on the virtual device alone")
    request.check_destinations()
    if not image.is_dir():
        raise InputError(f"{image}: expected a folder", "Only a root file system in a folder can be run from.")
    with open_image(image) as tree:
        found = current_version(project, InstallPrefix.at(tree, prefix), graph)
    digest = posixpath.basename(found.folder)
    runnable = Runnable(digest, found.manifest, found.graph, found.files, found.bundle.arithmetic)
    return run(project, runnable, request, project.root / "dist" / "images.evidence", image)
