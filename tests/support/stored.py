"""The projects under tests/formats, as their releases left them: graphs, bundles, approvals and an image."""

from projects import REPOSITORY, Folder

FORMATS = REPOSITORY / "tests/formats"
RELEASES = ("1", "2")  # those that have all of GRAPHS
# Together they use every operation, constants, per-channel weights, float16, a CPU table, sdk= and imported NBGs.
GRAPHS = ("windows", "matrices", "channels", "halves", "table", "with_sdk", "imported", "contract")


def unpacked(release, folder):
    """`table` has two versions: dist/table-1-sim.tar is the one that the image `root` can roll back to."""
    project = Folder.create(folder)
    project.npuseal("image", "new", "root")
    project.run("tar", "--no-same-owner", "-xpf", FORMATS / release / "project.tar.xz")
    return project
