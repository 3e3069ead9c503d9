"""Lay a graph out in rows, from its inputs down to its outputs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from npuseal.graph.model import Graph, Node, Tensor
from npuseal.text import count, shorten

MAX_NODES = 40  # more than these are drawn in groups
MAX_GROUPS = 12
MAX_LISTED = 1000
MAX_PORTS = 6  # more inputs, or outputs, than these share a box
WIDTH, HEIGHT, GAP, PITCH = 204, 42, 16, 62
LABEL, DETAIL = 24, 30  # the characters that fit on a box's two lines


@dataclass(eq=False)
class Box:
    kind: str  # input, node, group, opaque or output; a lane carries an arrow through a row, and is not drawn
    label: str = ""
    detail: str = ""
    tooltip: str = ""
    sources: list["Box"] = field(default_factory=list, repr=False)
    row: int = 0
    x: float = 0  # of its middle

    @property
    def width(self) -> int:
        return 0 if self.kind == "lane" else WIDTH

    @property
    def y(self) -> int:
        return GAP + self.row * PITCH


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    lines: list[tuple[str, bool]]  # an SVG path, and whether it ends at a box
    caption: str
    is_grouped: bool

    @property
    def is_wide(self) -> bool:
        """Too wide to stay readable beside the list of tensors."""
        return self.width > 3.5 * (WIDTH + GAP)


def draw(graph: Graph) -> Drawing:
    group = 1 if len(graph.nodes) <= MAX_NODES else math.ceil(len(graph.nodes) / MAX_GROUPS)
    rows = _rows(_boxes(graph, group))
    for row in rows:
        _place(row)
    boxes = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in boxes) - GAP
    for box in boxes:
        box.x = round(box.x - left)
    caption = "A box gives an operation and its result. A dot marks one that reads constants."
    if graph.is_contract:
        caption = "A bare contract gives the inputs and outputs, and says nothing of what lies between."
    elif group > 1:
        caption = f"Too many nodes to draw singly: a box holds up to {group:,} consecutive ones. They are listed below."
    return Drawing(
        width=round(max(box.x + box.width / 2 for box in boxes)) + GAP,
        height=boxes[-1].y + HEIGHT + GAP,
        boxes=[box for box in boxes if box.kind != "lane"],
        lines=[line for box in boxes for line in _lines(box)],
        caption=caption,
        is_grouped=group > 1,
    )


def listing(graph: Graph) -> list[tuple[Node, list[int]]]:
    """What the groups hide: each node, and the numbers of those that it reads from."""
    numbers = {name: number for number, node in enumerate(graph.nodes, 1) for name in node.outputs}
    return [(node, [numbers[name] for name in node.inputs if name in numbers]) for node in graph.nodes[:MAX_LISTED]]


def _boxes(graph: Graph, group: int) -> list[Box]:
    """Each after its sources. Nodes are in such an order already, so grouping neighbours makes no cycle."""
    boxes: list[Box] = []
    producers: dict[str, Box] = {}

    def add(kind: str, words: tuple[str, str, str], reads: Sequence[str], writes: Sequence[str]) -> None:
        sources = list(dict.fromkeys(producers[name] for name in reads if name in producers))
        boxes.append(Box(kind, shorten(words[0], LABEL), shorten(words[1], DETAIL), words[2], sources))
        producers.update(dict.fromkeys(writes, boxes[-1]))

    for names in _ports(graph.inputs):
        add("input", _port_words("input", graph.select(names)), (), names)
    if graph.is_contract:
        add("opaque", ("NBG", "contents not declared", "Compiled elsewhere"), graph.inputs, graph.outputs)
    for start in range(0, len(graph.nodes), group):
        nodes = graph.nodes[start : start + group]
        reads, writes = [name for n in nodes for name in n.inputs], [name for n in nodes for name in n.outputs]
        if len(nodes) == 1:
            add("node", _node_words(graph, nodes[0]), reads, writes)
        else:
            add("group", _group_words(nodes, start), reads, writes)
    for names in _ports(graph.outputs):
        add("output", _port_words("output", graph.select(names)), names, ())
    return boxes


def _ports(names: Sequence[str]) -> list[Sequence[str]]:
    return [names] if len(names) > MAX_PORTS else [[name] for name in names]


def _port_words(kind: str, tensors: Sequence[Tensor]) -> tuple[str, str, str]:
    first, *others = tensors
    if others:
        return (
            count(len(tensors), kind),
            count(sum(t.nbytes for t in tensors), "byte"),
            "They are listed with this picture",
        )
    return first.name, f"{kind}, {first.dtype}{_shape(first)}", f"{first.name}: {first.describe()}"


def _node_words(graph: Graph, node: Node) -> tuple[str, str, str]:
    result, operands = graph.by_name[node.outputs[0]], graph.select(node.inputs)
    label = node.op + " •" * any(tensor.is_constant for tensor in operands)
    lines = [node.name, *(f"{tensor.name}: {tensor.describe()}" for tensor in (*operands, *graph.select(node.outputs)))]
    shape = _shape(result)
    return label, f"{shorten(result.name, max(DETAIL - len(shape) - 1, 9))} {shape}", "\n".join(lines)


def _group_words(nodes: Sequence[Node], start: int) -> tuple[str, str, str]:
    tally = [f"{number:,} {op}" for op, number in Counter(node.op for node in nodes).most_common()]
    detail = ", ".join(tally[:2]) + ", …" * (len(tally) > 2)
    return f"Nodes {start + 1:,} to {start + len(nodes):,}", detail, ", ".join(tally)


def _shape(tensor: Tensor) -> str:
    return "[" + ",".join(map(str, tensor.shape)) + "]"


def _rows(boxes: list[Box]) -> list[list[Box]]:
    """Afterwards every arrow joins neighbouring rows, so none passes behind a box."""
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
    for box in boxes:
        if not box.sources:  # an input waits until it is needed
            box.row = min((reader.row - 1 for reader in boxes if box in reader.sources), default=0)
    lanes: dict[tuple[Box, int], Box] = {}

    def carried(source: Box, row: int) -> Box:
        if source.row < row and (source, row) not in lanes:
            lanes[source, row] = Box("lane", sources=[carried(source, row - 1)], row=row)
        return lanes.get((source, row), source)

    for box in boxes:
        box.sources = [carried(source, box.row - 1) for source in box.sources]
    everything = [*boxes, *lanes.values()]
    return [[box for box in everything if box.row == row] for row in sorted({box.row for box in boxes})]


def _place(row: list[Box]) -> None:
    """Side by side in the order of their sources, and on average right below them."""
    wishes = {box: fmean(source.x for source in box.sources) for box in row if box.sources}
    edge = 0.0
    for box in sorted(row, key=lambda box: wishes.get(box, math.inf)):
        box.x, edge = edge + box.width / 2, edge + box.width + GAP
    shift = fmean(wish - box.x for box, wish in wishes.items()) if wishes else 0
    for box in row:
        box.x += shift


def _lines(box: Box) -> Iterator[tuple[str, bool]]:
    is_lane = box.kind == "lane"
    for index, source in enumerate(sorted(box.sources, key=lambda source: source.x), 1):
        x = round(box.x + box.width * (index / (len(box.sources) + 1) - 0.5) * 0.8)  # arrowheads stay apart
        top, bottom = source.y + HEIGHT, box.y + HEIGHT * is_lane
        yield f"M{source.x} {top}C{source.x} {top + 12} {x} {top + 2} {x} {box.y - 6}V{bottom}", not is_lane
