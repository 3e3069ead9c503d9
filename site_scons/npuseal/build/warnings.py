"""What a user should know of a bundle that passed every check. It is sealed, and shown wherever the bundle is."""

from collections.abc import Iterator

from npuseal.backend.chip.profile import Profile
from npuseal.build.build import Build
from npuseal.build.outputs import NbgRecord
from npuseal.conformance.links import Qualification
from npuseal.targets.target import Target
from npuseal.text import count


def warnings(build: Build, made: NbgRecord, qualification: Qualification) -> Iterator[str]:
    if "device" not in {made.origin, qualification.ran_on}:  # or else a board has shown what its driver takes
        yield from _too_new(made.nbg.version, build.target)
    graph = build.graph
    if build.libraries and build.programs.sdk.vtables is None:
        yield "the SDK's libtim-vx.so does not show its vtables, so they were not checked against its headers."
    yield from graph.warnings

    if build.plan and build.read("profile.json") and (slow := build.record(Profile, "profile.json").on_shaders(graph)):
        is_per_channel = any(graph.by_name[node.inputs[1]].axis is not None for node in slow)
        advice = "per_channel=nn moves those with per-channel weights." if is_per_channel else "Use 8-bit tensors."
        yield f"{count(len(slow), 'convolution')} fell from the NN engine to the far slower shader cores. {advice}"


def _too_new(version: int, target: Target) -> Iterator[str]:
    if (firmware := target.firmware) and version > firmware.newest_nbg_version:
        yield f"this NBG has version {version:#010x}, but the board's usual driver is {firmware.describe()}."
