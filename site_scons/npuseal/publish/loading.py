"""Hold a published binary against the libraries that the loader would give it, without running any."""

import posixpath
from collections.abc import Collection, Mapping

from npuseal.bundle.libraries import TIM_VX
from npuseal.images.tree import Tree
from npuseal.policy.driver import Compatibility, check_compatibility
from npuseal.policy.elf import Elf, parse_elf
from npuseal.publish.linking import Linkage, Loaded
from npuseal.targets.runtimes import DRIVER_LIBRARIES, DRIVERS


def linkage_of(tree: Tree, path: str, sealed: Collection[str]) -> Linkage:
    """`sealed` has the paths of the libraries that were published with the binary at `path`."""
    # Binaries that were sealed before they had a run path have always been started with LD_LIBRARY_PATH.
    has_run_path = parse_elf(tree.read(path), path).search_paths
    return Linkage(tree, path, [] if has_run_path else sorted({posixpath.dirname(each) for each in sealed}))


def check_loading(
    linkage: Linkage, sealed: Collection[str], vtables: Mapping[str, int], nbg_version: int
) -> Compatibility:
    tree, program = linkage.tree, linkage.program.elf
    assumed = [
        f"whether LD_LIBRARY_PATH will be set to {folder}: this bundle has no run path; build it again to get one"
        for folder in linkage.library_path
    ]
    displaced = [
        f"{library.path} would be loaded in place of the sealed {name}; relink what needs it without a run path"
        for name, library in linkage.libraries.items()
        if name in map(posixpath.basename, sealed) and tree.resolve(library.path) not in sealed
    ]
    tim_vx, driver = _elf(linkage.libraries.get(TIM_VX)), driver_of(linkage)
    misnamed = [
        f'the image has its driver as {driver.path}: build for a target with abi.{each.source} = "{driver.name}"'
        for each in DRIVERS
        for name in program.needed
        if driver and {name, driver.name} <= {*each.libraries} and name not in linkage.libraries
    ]
    suited = check_compatibility(tim_vx, _elf(driver), vtables if TIM_VX in program.needed else None, nbg_version)
    return Compatibility((*linkage.problems, *misnamed, *displaced), (*assumed, *linkage.not_checked)) + suited


def driver_of(linkage: Linkage) -> Loaded | None:
    """If a library is missing, it may be the one that leads to the driver; that is judged all the same."""
    loaded = (each for name, each in linkage.libraries.items() if name.startswith(DRIVER_LIBRARIES))
    unreached = () if linkage.is_complete else filter(None, map(linkage.find, DRIVER_LIBRARIES))
    return next(loaded, None) or next(iter(unreached), None)


def _elf(library: Loaded | None) -> Elf | None:
    return library.elf if library else None
