"""What a user should know of a bundle that passed every check. It is sealed, and shown wherever the bundle is."""

from collections.abc import Iterator

from npuseal.backend.chip.coverage import is_constant
from npuseal.backend.chip.profile import Profile
from npuseal.build.build import Build
from npuseal.targets.target import Origin
from npuseal.text import count


def warnings(build: Build, origin: Origin) -> Iterator[str]:
    graph, expected = build.graph, build.read("vectors/expected.bin")
    if expected and is_constant(graph, graph.unpack(graph.outputs, expected)):
        yield (
            "every vector has the same expected outputs, so a runner that computed nothing would pass. "
            "Add real inputs to the graph's vectors/ folder; `npuseal import` gives a model one."
        )
    if origin == "simulator" and (slow := build.record(Profile, "profile.json").on_shaders(graph)):
        is_per_channel = any(graph.by_name[node.inputs[1]].axis is not None for node in slow)
        advice = "per_channel=nn moves those with per-channel weights." if is_per_channel else "Use 8-bit tensors."
        yield f"{count(len(slow), 'convolution')} fell from the NN engine to the far slower shader cores. {advice}"
