"""Which engine runs each node, and what the vendor's compiler estimates that it costs.

Three things that a compile leaves are joined here. The log has a block for each operation, with its layer's number.
The NBG gives the layers other ids, which rise in the same order. A trace file gives those for each step of the plan.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from npuseal.backend.plan import Plan
from npuseal.graph.model import Graph, Node
from npuseal.schema import Model

# They make the compiler print its estimates and write TRACE_FILE, and change no byte of the NBG.
PROFILE_SETTINGS = {
    "NN_EXT_SHOW_PERF": "1",
    "VIV_VX_DEBUG_LEVEL": "1",
    "VIV_VX_ENABLE_PRINT_TARGET": "1",
    "VIV_VX_DUMP_NODE_TRACE_DB": "1",
}
TRACE_FILE = "node_trace_db.json"

Engine = Literal["nn", "tp", "shader"]
ENGINES: dict[str, Engine] = {"NN": "nn", "TP": "tp", "SH": "shader"}
BLOCK = re.compile(
    r"^layer_id:(?P<layer_id>\d+) layer_name:(?P<kernel>.*)\n"
    r"operation_id:(?P<operation_id>\d+) operation_name:(?P<operation>.*) operation_target:\w+_(?P<engine>NN|TP|SH)\n"
    r"(?:.*\n)*?ReadBW: (?P<read>\d+)\nWriteBW: (?P<write>\d+)\nCycleCount: (?P<cycles>\d+)",
    re.MULTILINE,
)


class Layer(Model):
    """One operation of one engine. A node may take several, and one may do the work of several nodes."""

    nodes: tuple[str, ...]  # none for a copy that the vendor added, such as from int8 to uint8
    engine: Engine
    kernel: str  # this and `operation` are the vendor's names
    operation: str
    cycles: int
    read_bytes: int  # from and to main memory
    write_bytes: int

    def describe(self) -> str:
        return f"{self.kernel} ({self.operation}) on the {self.engine} engine for {list(self.nodes)}"


class Profile(Model):
    format: Literal[1] = 1
    layers: tuple[Layer, ...]
    clock_mhz: int  # the board's, or else what the vendor assumes
    sram_bytes: int  # the most on-chip memory in use at once
    pool_bytes: int  # the main memory that the NBG asks for, for the tensors between its layers

    @property
    def cycles(self) -> int:
        return sum(layer.cycles for layer in self.layers)

    @property
    def is_matched(self) -> bool:
        """Whether the compiler's log could be joined to the graph's nodes."""
        return any(layer.nodes for layer in self.layers)

    def fits(self, graph: Graph) -> bool:
        return {name for layer in self.layers for name in layer.nodes} <= {node.name for node in graph.nodes}

    def first_difference(self, other: "Profile") -> tuple[str, str] | None:
        """The first layer that each has, where the two compiles did not choose the same engine and kernel."""
        own, others = ([layer.describe() for layer in each.layers] for each in (self, other))
        return next((pair for pair in zip_longest(own, others, fillvalue="nothing") if pair[0] != pair[1]), None)

    def on_shaders(self, graph: Graph) -> list[Node]:
        """The convolutions that fell to the shader cores."""
        names = {name for layer in self.layers if layer.engine == "shader" for name in layer.nodes}
        return [node for node in graph.nodes if node.op == "Conv" and node.name in names]


def parse_profile(log: str, trace: bytes, plan: Plan, layer_ids: Sequence[int], pool_bytes: int) -> Profile:
    """`layer_ids` and `pool_bytes` are the NBG's. Nothing else of the log is kept, as it holds addresses."""
    found = list(BLOCK.finditer(log))
    # For a real chip, the vendor appends small layers that serve the hardware alone. It logs each as layer 0 again.
    appended = len(layer_ids) - len({block["layer_id"] for block in found})
    if 0 < appended < len(found) and all(block["layer_id"] == "0" for block in found[-appended:]):
        found, layer_ids = found[:-appended], sorted(layer_ids)[:-appended]
    tiles = defaultdict(list)  # a large operation is done, and listed, in several
    for block in found:
        tiles[block["layer_id"], block["operation_id"]].append(block)
    listed = sorted({layer for layer, _ in tiles}, key=int)
    ids = dict(zip(listed, sorted(layer_ids), strict=True)) if len(listed) == len(layer_ids) else {}
    nodes = _nodes_by_id(trace, plan)
    layers = [
        Layer(
            nodes=tuple(nodes.get(ids.get(layer, -1), ())),
            engine=ENGINES[blocks[0]["engine"]],
            kernel=blocks[0]["kernel"].rpartition(".")[2],
            operation=blocks[0]["operation"].partition("VXNNE_OPERATOR_")[2].lower(),
            cycles=sum(int(each["cycles"]) for each in blocks),
            read_bytes=sum(int(each["read"]) for each in blocks),
            write_bytes=sum(int(each["write"]) for each in blocks),
        )
        for (layer, _), blocks in tiles.items()
    ]
    clock, sram = (_largest(label, log) for label in ("FreqInMHZ:", "VIPSRAM: Peak used"))
    return Profile(layers=tuple(layers), clock_mhz=clock, sram_bytes=sram, pool_bytes=pool_bytes)


def _nodes_by_id(trace: bytes, plan: Plan) -> dict[int, dict[str, None]]:
    """The vendor counts the plan's steps from 1, and gives what it adds itself far higher numbers."""
    nodes: dict[int, dict[str, None]] = defaultdict(dict)
    for entry in sorted(json.loads(trace or b"[]") or (), key=lambda entry: entry["uid"]["id"]):
        if 0 < (step := entry["uid"]["id"]) <= len(plan.steps):
            for layer in entry["profile_node_ids"] or ():
                nodes[layer["node_id"]][plan.steps[step - 1].node] = None
    return nodes


def _largest(label: str, log: str) -> int:
    return max(map(int, re.findall(rf"\b{label} (\d+)", log)), default=0)
