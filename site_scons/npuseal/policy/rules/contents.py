"""That a binary is the one for this graph and this NBG."""

import itertools
import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np

from npuseal.backend import table as layout
from npuseal.backend.kernels import kernel_named
from npuseal.backend.lookup import gets_table, lookup_table, table_rows
from npuseal.backend.plan import runner_plan
from npuseal.policy.code.calls import Call, Code
from npuseal.policy.report import Finding, NotApplicableError, UndecidedError
from npuseal.policy.rule import Rule, Subject
from npuseal.schema import sha256

CONSTRUCTOR = re.compile(r"_ZN3tim2vx3ops\d+(\w+?)C[12]E.*")
NBG_NODES = {"vxCreateGenericNode", "vip_create_network"}  # where `allowed-imports` leaves no other kind of kernel
FROM_MEMORY = ("vx_vivante_pointer", 2)  # as OpenVX and VIPLite say it
REBUILD = "Build it again from this graph, with the same parameters."


def _require_read(subject: Subject, place: range, what: str) -> None:
    if not any(address in place for address in subject.addresses_read):
        raise UndecidedError(Finding(message=f"no code reads the {what}, so it proves nothing", address=place.start))


def _graph_table(subject: Subject) -> tuple[range, layout.Table]:
    place, table = subject.tables.graph()
    _require_read(subject, place, "graph table")
    if subject.sealed_tables and table.version != (sealed := subject.sealed_tables.layout):
        raise UndecidedError(f"expected a graph table of layout {sealed}, as was sealed, found {table.version}")
    return place, table


class Operations(Rule):
    id = "operations"
    proves = (
        "It constructs each kind of TIM-VX operation as often as the plan does, on its longest path, and no other "
        'kind; the table gives their kinds, tensors and arguments as the plan does. With `of = "nbg"`: one NBG alone, '
        "as a TIM-VX operation, an OpenVX node or a VIPLite network."
    )
    cannot_see = "That each constructor is given its own row of the table. The fixed code stops if it is not."
    fix = REBUILD

    of: Literal["graph", "nbg"]

    def check(self, subject: Subject) -> Iterator[Finding]:
        code = subject.code
        plan = subject.plan if self.of == "graph" else None
        expected = Counter(kernel_named(step.kernel).cpp_class for step in plan.steps) if plan else Counter(NBG=1)
        symbols: dict[str, list[str]] = {kind: [] for kind in expected}
        for symbol in subject.elf.imports:
            if constructor := CONSTRUCTOR.fullmatch(symbol.name):
                symbols.setdefault(constructor[1], []).append(symbol.name)
            elif symbol.name in NBG_NODES:
                symbols.setdefault("NBG", []).append(symbol.name)
        for kind, names in symbols.items():
            calls = code.calls_to(*names)
            if (found := _executions(code, calls, expected[kind] + 1)) != expected[kind] or not expected[kind]:
                amount = "more" if found > expected[kind] > 0 else found or ("none" if expected[kind] else "its import")
                message = f"expected {expected[kind]} {kind} operations, found {amount}"
                yield code.finding(message, calls[0].instruction) if calls else Finding(message=message)
        if plan:
            place, table = _graph_table(subject)
            if _wiring(table) != _wiring(layout.table_of(plan, table.version)):
                yield Finding(
                    message="the operations' kinds, tensors or arguments are not the plan's", address=place.start
                )


def _executions(code: Code, calls: list[Call], cap: int) -> int:
    """Exported functions that lead to the one same site are alternatives. Every other entry point adds its own."""
    sites = {call.instruction.address for call in calls if call.is_live}
    counts = code.flow.most_executions(sites, cap)
    exported = {symbol.address for symbol in code.elf.symbols if symbol.is_defined} - {code.elf.entry}
    if len(sites) > 1:
        return sum(counts.values())
    alternatives = [counts.pop(entry) for entry in exported & set(counts)]
    return sum(counts.values()) + max(alternatives, default=0)


def _wiring(table: layout.Table) -> list[tuple[int, ...]]:
    """Each step's row, with its words in place of where they begin."""
    at = table.layout.step_fields.index("first word")
    ends = [*(step[at] for step in table.steps[1:]), len(table.words)]
    rows = zip(table.steps, ends, strict=False)
    return [(*step[:at], *step[at + 1 :], *table.words[step[at] : end]) for step, end in rows]


class Tensors(Rule):
    id = "tensors"
    proves = (
        "The one tensor table is read-only, is read by the code, and equals the plan's in roles, types, shapes, "
        'scale bits and zero points. With `of = "nbg"`: the inputs and outputs alone, and their pairs of state.'
    )
    cannot_see = "That the code uses the table faithfully. The NBG's own descriptors and qualification test that."
    fix = REBUILD

    of: Literal["graph", "nbg"]

    def check(self, subject: Subject) -> Iterator[Finding]:
        plan = subject.plan if self.of == "graph" else runner_plan(subject.require_graph())
        place, table = _graph_table(subject)
        wanted = layout.table_of(plan, table.version)
        counts = [(len(each.tensors), each.inputs, each.outputs) for each in (wanted, table)]
        if counts[0] != counts[1]:
            expected, found = ("{} tensors, {} inputs and {} outputs".format(*count) for count in counts)
            yield Finding(message=f"expected {expected}, found {found}", address=place.start)
            return
        for index, tensor in enumerate(plan.tensors):
            for (field, want), (_, have) in zip(_fields(wanted, index), _fields(table, index), strict=False):
                if want != have:
                    address = place.start + 32 + 4 * len(table.layout.tensor_fields) * index
                    yield Finding(message=f"{tensor.name!r}: {field}: expected {want}, found {have}", address=address)
                    break
        if self.of == "nbg" and _wiring(table) != _wiring(layout.runner_table(subject.require_graph(), table.version)):
            yield Finding(message="the pairs of state are not the graph's", address=place.start)


def _fields(table: layout.Table, index: int) -> Iterator[tuple[str, object]]:
    row = dict(zip(table.layout.tensor_fields, table.tensors[index], strict=True))
    yield from row.items()
    scales = itertools.chain(table.words[row["first scale"] :][: row["scale count"]], itertools.repeat(0))
    for bits in itertools.islice(scales, row["scale count"]):
        yield "scale", f"{struct.unpack('<f', bits.to_bytes(4, 'little'))[0]:.9g} ({bits:#010x})"


class Constants(Rule):
    id = "constants"
    proves = "The one table of constants is read-only, is read by the code, and equals the plan's byte for byte."
    cannot_see = "What the vendor's compiler makes of them. Qualification tests that."
    fix = REBUILD

    def check(self, subject: Subject) -> Iterator[Finding]:
        plan, (address, found) = subject.plan, subject.tables.weights
        subject.tables.find(layout.WEIGHTS_MAGIC, "table of constants")
        _require_read(subject, range(address - 16, address + 1), "table of constants")
        if len(found) != len(plan.weights):
            message = f"expected {len(plan.weights):,} bytes of constants, found {len(found):,}"
            yield Finding(message=message, address=address)
        elif (offset := _first_difference(found, memoryview(plan.weights))) is not None:
            owners = (
                t.name for t in plan.tensors if t.offset is not None and 0 <= offset - t.offset < t.load(None).nbytes
            )
            what = next((f"the constant {name!r}" for name in owners), "a byte between the constants")
            yield Finding(message=f"{what} differs from the graph's", address=address + offset)


def _first_difference(one: memoryview, other: memoryview) -> int | None:
    for start in range(0, len(one), 1 << 20):
        left, right = (np.frombuffer(each[start : start + (1 << 20)], np.uint8) for each in (one, other))
        if (differing := left != right).any():
            return start + int(differing.argmax())
    return None


class CpuTable(Rule):
    id = "cpu-table"
    proves = "The library's one table is read-only, is read by the code, and holds the expected answer to every code."
    cannot_see = "A table whose graph has weights, once it is published: an image holds those only inside the NBG."
    fix = REBUILD

    def check(self, subject: Subject) -> Iterator[Finding]:
        graph, (address, found) = subject.require_graph(), subject.tables.weights
        _require_read(subject, range(address - 16, address + 1), "CPU table")
        if graph.lacks_weights:
            raise NotApplicableError("the graph's weights were not given")
        has_table = subject.sealed_tables.has_cpu_table if subject.sealed_tables else gets_table(graph)
        is_whole = len(found) == 256 * table_rows(graph) * has_table
        if not is_whole or (has_table and found != lookup_table(graph, subject.sealed_arithmetic)):
            yield Finding(message="the table is not the reference's for this graph", address=address)


class NbgImport(Rule):
    id = "nbg-import"
    proves = (
        "Reachable code calls the function `by`, and each call has the constant kind for an NBG in memory. "
        "So the driver is given bytes, and opens no file that the pin does not cover."
    )
    cannot_see = "That the bytes are those that were hashed; tests of the fixed code do."
    fix = "Read the NBG, compare it with the pin, and import it from memory."

    by: Literal["vxImportKernelFromURL", "vip_create_network"] = "vxImportKernelFromURL"

    def check(self, subject: Subject) -> Iterator[Finding]:
        calls = subject.code.calls_to(self.by)
        if not any(call.is_live for call in calls):
            yield Finding(message="no reachable code imports an NBG")
        for call in calls:
            kinds = call.numbers(2) if self.by == "vip_create_network" else subject.code.strings(call, 1)
            if kinds is None:
                raise UndecidedError(subject.code.finding("the kind of this import is not constant", call.instruction))
            for kind in kinds:
                if kind not in FROM_MEMORY:
                    yield subject.code.finding(f"it imports a kernel of the kind {kind!r}", call.instruction)


class NbgPin(Rule):
    id = "nbg-pin"
    proves = "The one pin is read-only, is read by the code, and holds the size and SHA-256 of this NBG."
    cannot_see = (
        "That the code compares them rightly; tests of the fixed code do. With no NBG given, it does not apply."
    )
    fix = "Build the runner again for this NBG."

    def check(self, subject: Subject) -> Iterator[Finding]:
        place, size, digest = subject.tables.pin()
        _require_read(subject, place, "NBG pin")
        if subject.nbg is None:
            raise NotApplicableError(f"no NBG was given to compare with its pin, {digest}")
        if (size, digest) != (len(subject.nbg), expected := sha256(subject.nbg)):
            message = f"expected a pin for {expected} of {len(subject.nbg):,} bytes, found {digest} of {size:,}"
            yield Finding(message=message, address=place.start)
