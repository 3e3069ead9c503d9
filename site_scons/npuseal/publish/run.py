"""Run a graph as it is published, with the image's own libraries."""

import contextlib
from dataclasses import replace
from pathlib import Path

from npuseal import files
from npuseal.bundle.libraries import TIM_VX
from npuseal.bundle.members import TWIN
from npuseal.bundle.seal import open_bundle
from npuseal.errors import BlockedError, InputError, NpusealError
from npuseal.execution.modes import Runnable
from npuseal.execution.run import Ran, Replayed, RunRequest, run
from npuseal.images import open_image
from npuseal.images.tree import Tree
from npuseal.project import Project
from npuseal.publish.audit import Published, current_version
from npuseal.publish.driver import has_real_driver
from npuseal.publish.loading import linkage_of
from npuseal.publish.prefix import InstallPrefix
from npuseal.schema import Bytes


def run_published(project: Project, image: Path, prefix: str, graph: str, request: RunRequest) -> Ran | Replayed:
    """Check the graph's current version and run it on the virtual device. The evidence is kept in the project."""
    if request.is_live:
        raise InputError("--image runs on the virtual device alone")
    request.check_destinations()
    if not image.is_dir():
        raise InputError(f"{image}: expected a folder", "Only a root file system in a folder can be run from.")
    with open_image(image) as tree:
        found = current_version(project, InstallPrefix.at(tree, prefix), graph)
        runnable = Runnable.of(found.bundle)
        # The virtual device puts its bridge in a sealed TIM-VX's place, so that runner never reaches a driver.
        if not request.replay and f"lib/{TIM_VX}" not in runnable.members:
            _require_no_real_driver(image, tree, found)
    if TWIN in found.manifest.files:
        runnable = replace(runnable, members={**runnable.members, TWIN: _twin(project, found)})
    return run(project, runnable, request, project.root / "dist" / "images.evidence", image)


def _require_no_real_driver(image: Path, tree: Tree, published: Published) -> None:
    if has_real_driver(linkage_of(tree, f"{published.folder}/bin/run", published.libraries)):
        graph = published.manifest.graph
        raise BlockedError(
            f"{image} has a board's real driver, which needs an NPU, so {graph} cannot run there on the simulator",
            "`npuseal audit` checks that this driver loads it. To see its results, run the bundle itself: "
            "`npuseal run BUNDLE qualify`, on the simulator or, with --device URL, on the board.",
        )


def _twin(project: Project, published: Published) -> Bytes:
    """It stays out of the image, so it is taken from a bundle that has the same one."""
    manifest = published.manifest
    for path in sorted((project.root / "dist").glob(f"{manifest.graph}*-{manifest.target}.tar")):
        with contextlib.suppress(NpusealError):
            bundle = open_bundle(files.read(path), str(path))
            if bundle.manifest.files.get(TWIN) == manifest.files[TWIN]:
                return bundle.member(TWIN)
    raise BlockedError(
        f"the simulator runs a twin of this NBG for {manifest.target}, and an image holds none",
        f"Put the bundle that was published in dist/, as {manifest.graph}-{manifest.target}.tar.",
    )
