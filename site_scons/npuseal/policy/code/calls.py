"""Name every call that leaves the binary.

TIM-VX's methods are virtual, and Graph's offsets coincide with Tensor's. So a virtual call has a name only if
its receiver is loaded from a static slot, or an array of them, and every write there is a call that returns one class.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from npuseal.backend.table import INSTANCES
from npuseal.policy.code import values
from npuseal.policy.code.flow import Flow
from npuseal.policy.code.listing import R_JUMP_SLOT, Instruction, Listing, evidence
from npuseal.policy.code.values import Address, Imported, Load, Number, Registers, Sum, This, Value
from npuseal.policy.elf import Elf
from npuseal.policy.report import Finding, UndecidedError

# What fills a slot, in the order in which each needs the one before.
FACTORIES = {
    "_ZN3tim2vx7Context6CreateEv": "Context",
    "Context::CreateGraph": "Graph",
    "Graph::CreateTensor": "Tensor",
}
LOADS = {"ldr", "ldur", "ldp", "ldrb", "ldrh", "ldar"}
CALLBACK = "callback"
RESULT_REGISTER = 8
MAX_STRING = 4096


@dataclass(frozen=True)
class Call:
    name: str  # an import's symbol, or Class::Method
    instruction: Instruction
    registers: Registers
    is_live: bool  # some entry point leads to it

    def numbers(self, argument: int) -> frozenset[int] | None:
        value = self.registers.get(argument)
        return value.choices if isinstance(value, Number) else None


class Code:
    def __init__(self, elf: Elf, vtables: Mapping[str, int]) -> None:
        self.elf = elf
        self.flow = Flow(Listing(elf))
        self._methods = {(name.partition("::")[0], offset): name for name, offset in vtables.items()}
        self._slots: dict[int, str] = {}
        self._sizes: dict[int, int] = {}  # of each slot, or array of slots
        self.doubts: list[Finding] = []
        self._reached = [(self.flow.listing.instructions[at], known) for at, known in sorted(self.flow.before.items())]
        self._branches = [
            (each, known)
            for each, known in self._reached
            if each.target is not None or each.is_indirect or each.is_return or each.mnemonic == ".byte"
        ]
        for factory, made in FACTORIES.items():
            for call in self._find_calls()[0]:
                if call.name == factory:
                    self._claim_slot(call, made)
        self.calls, unexplained = self._find_calls()
        self.doubts += [self.finding("nothing shows where this branch goes", each) for each in unexplained]
        self.doubts += [self.finding("control leaves the code here", each) for each in self.flow.strays.values()]
        self.doubts += self._other_writes()

    def finding(self, message: str, instruction: Instruction) -> Finding:
        return evidence(self.elf, message, instruction.address, instruction)

    def calls_to(self, *names: str) -> list[Call]:
        """All of them: a function whose address is handed around could be called from anywhere."""
        for relocation in self.elf.relocations:
            if relocation.symbol and relocation.type != R_JUMP_SLOT:
                name = self.elf.symbols[relocation.symbol].name
                if name in names:
                    raise UndecidedError(Finding(message=f"the address of {name} is taken", address=relocation.address))
        return [call for call in self.calls if call.name in names]

    def strings(self, call: Call, argument: int) -> list[str] | None:
        """Every text that the argument can point to, if each is constant."""
        value = call.registers.get(argument)
        if not isinstance(value, Address) or value.indexed:
            return None
        texts = []
        for address in sorted(value.choices):
            text = bytearray()
            while (octet := self.elf.read_only(address + len(text), 1)) and octet[0] and len(text) < MAX_STRING:
                text += octet
            if not octet or octet[0]:
                return None
            texts.append(text.decode(errors="backslashreplace"))
        return texts

    def _find_calls(self) -> tuple[list[Call], list[Instruction]]:
        listing, calls, unexplained = self.flow.listing, [], []
        for instruction, registers in self._branches:
            is_live = instruction.address in self.flow.live
            name = listing.stubs.get(instruction.target or -1)
            if instruction.is_indirect:
                is_plain = instruction.mnemonic in {"br", "blr"}
                name = self._name(values.read(registers, instruction.operands[0]), registers) if is_plain else None
                unexplained += [instruction] if name is None else []
            elif (instruction.is_return and 30 in registers) or (instruction.mnemonic == ".byte" and is_live):
                unexplained.append(instruction)
            if name:
                calls.append(Call(name, instruction, registers, is_live))
        return calls, unexplained

    def _name(self, target: Value | None, registers: Registers) -> str | None:  # noqa: PLR0911
        """Of what an indirect branch calls; empty for the loader's own machinery."""
        tags = self.elf.tags
        match target:
            case Imported(name):
                return name
            case Load(Address(choices, True)) if choices == {tags.get("INIT_ARRAY")}:
                return ""  # the static constructors, which are entry points anyway
            case Load(Address(choices, False)) if choices == {tags.get("PLTGOT", 0) + 16}:
                return ""  # the resolver of lazy imports
            case Load(Address(choices, indexed)) if len(choices) == 1 and self._holds_callback(min(choices), indexed):
                return CALLBACK
            case Load(Sum(Load(receiver), offset)) if registers.get(0) == receiver:
                return self._method(receiver, offset)
            case Load(Load(receiver)) if registers.get(0) == receiver:
                return self._method(receiver, 0)
        return None

    def _holds_callback(self, variable: int, is_array: bool) -> bool:
        """It starts as null, and is only ever given a field of the structure that an outside caller passed."""
        size = 8 * INSTANCES if is_array else 8
        if not any(
            s.holds(variable, size) and variable >= s.address + s.file_size for s in self.elf.segments_of("PT_LOAD")
        ):
            return False
        stores = []
        for each, registers, place in self._stores:
            if _touches(place, values.width_of(each), variable, size):
                is_whole = each.mnemonic == "str" and place == Address(frozenset({variable}), is_array)
                value = values.read(registers, each.operands[0])
                stores.append(is_whole and isinstance(value, Load) and _is_field(value.address))
        is_relocated = any(variable <= at < variable + size for at in self.flow.listing.relocations)
        return bool(stores) and all(stores) and not is_relocated

    @cached_property
    def _stores(self) -> list[tuple[Instruction, Registers, Address]]:
        """Every instruction that may write something other than zero to static memory."""
        stores = []
        for each, registers in self._reached:
            if each.mnemonic not in LOADS and isinstance(place := values.accessed(each, registers), Address):
                stored = {operand for operand in each.operands if not operand.startswith("[")}
                if not (each.mnemonic in values.PLAIN_STORES and stored <= {"xzr", "wzr"}):
                    stores.append((each, registers, place))
        return stores

    def _method(self, receiver: Value, offset: int) -> str | None:
        match receiver:
            case Sum(This(), 16) if offset == 0:
                return "destructor"  # of the object inside std::make_shared's block
            case Load(Address(choices)):
                if offset in {16, 24} and all(slot - 8 in self._slots for slot in choices):
                    return "destructor"  # a std::shared_ptr's second word leads to its control block
                classes = {self._slots.get(slot, "") for slot in choices}
                if len(classes) == 1:
                    return self._methods.get((classes.pop(), offset))
        return None

    def _claim_slot(self, call: Call, made: str) -> None:
        result = call.registers.get(RESULT_REGISTER)
        if not isinstance(result, Address):
            self.doubts.append(self.finding(f"this {made} is not kept in a static slot", call.instruction))
            return
        size = 16 * INSTANCES if result.indexed and made != "Tensor" else 16  # the tensors' number is not known here
        for slot in result.choices:
            others = (other for other, kind in self._slots.items() if (other, kind) != (slot, made))
            if any(other - size < slot < other + self._sizes[other] for other in others):
                self.doubts.append(self.finding(f"this {made} overwrites another object's slot", call.instruction))
            self._slots[slot], self._sizes[slot] = made, max(size, self._sizes.get(slot, 0))

    def _other_writes(self) -> Iterator[Finding]:
        def touches_slot(address: Value | None, width: int) -> bool:
            return any(_touches(address, width, slot, size) for slot, size in self._sizes.items())

        for each, _, place in self._stores:
            if touches_slot(place, values.width_of(each)):
                yield self.finding("this store changes a TIM-VX object's slot", each)
        for call in self.calls:
            if call.name not in FACTORIES and touches_slot(call.registers.get(0), 1):
                yield self.finding(f"{call.name} is given a TIM-VX object's slot", call.instruction)


def _touches(address: Value | None, width: int, start: int, size: int) -> bool:
    return isinstance(address, Address) and any(start - width < place < start + size for place in address.choices)


def _is_field(address: Value) -> bool:
    return (address.base if isinstance(address, Sum) else address) == This()
