"""Carry what is known of the registers along every path, into callees too, until nothing changes."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable

from npuseal.policy.code.listing import TRAPS, Instruction, Listing
from npuseal.policy.code.values import Address, Registers, This, accessed, join, number_of, step

ARGUMENTS = range(9)  # x8 says where a returned object goes


class Flow:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.before: dict[int, Registers] = {}
        self.strays: dict[int, Instruction] = {}  # those after which control leaves the code
        self.roots = listing.entry_points()
        self._settle(self.roots, frozen=())
        while taken := self.formed_addresses(("add", "adr")).intersection(listing.instructions) - self.roots:
            self.roots |= taken  # a callback, which anybody may call with anything
            self._settle(taken, frozen=())
        self.live = set(self.before)
        # Code that nothing reaches is held to the same rules, without muddying what is known of the rest.
        stub_bodies = {start + 4 * index for start in listing.stubs for index in range(4)}
        for address, instruction in listing.instructions.items():
            is_padding = instruction.mnemonic in {"nop", *TRAPS}
            if address not in self.before and address not in stub_bodies and not is_padding:
                self._settle([address], frozen=self.live)

    def formed_addresses(self, mnemonics: Collection[str] = ("add", "adr", "ldr", "ldur", "ldp")) -> set[int]:
        """The addresses that these kinds of instruction compute or read."""
        formed: set[int] = set()
        for address, registers in self.before.items():
            if (instruction := self.listing.instructions[address]).mnemonic in mnemonics:
                register = number_of(instruction.operands[0])
                result = None if register is None else step(self.listing, instruction, registers).get(register)
                for value in (result, accessed(instruction, registers)):
                    formed |= value.choices if isinstance(value, Address) else set()
        return formed

    def most_executions(self, sites: Collection[int], cap: int) -> dict[int, int]:
        """For each entry point, how often one call of it can pass through `sites` at most, up to `cap`."""
        listing = self.listing
        leads_here = defaultdict(list)
        for address in self.live:
            instruction = listing.instructions[address]
            for later in (*listing.successors(instruction), instruction.target):
                leads_here[later].append(address)
        most: dict[int | None, int] = defaultdict(int)
        queue = [-site for site in sites if site in self.live]
        heapq.heapify(queue)
        while queue:
            instruction = listing.instructions[-heapq.heappop(queue)]
            count = (instruction.address in sites) + (most[instruction.target] if instruction.is_call else 0)
            count = min(cap, count + max((most[later] for later in listing.successors(instruction)), default=0))
            if count > most[instruction.address]:
                most[instruction.address] = count
                for earlier in leads_here[instruction.address]:
                    heapq.heappush(queue, -earlier)
        return {root: most[root] for root in self.roots if most[root]}

    def _settle(self, starts: Iterable[int], frozen: Collection[int]) -> None:
        listing = self.listing
        queue = sorted(start for start in starts if self._merge(start, {0: This()}))
        while queue:
            instruction = listing.instructions[heapq.heappop(queue)]
            if queue and queue[0] == instruction.address:
                continue
            before = self.before[instruction.address]
            after = step(listing, instruction, before)
            edges = [(later, after) for later in listing.successors(instruction)]
            if instruction.is_call and instruction.target is not None and instruction.target not in listing.stubs:
                edges.append((instruction.target, {each: before[each] for each in ARGUMENTS if each in before}))
            for later, registers in edges:
                if later not in listing.instructions:
                    if not frozen:
                        self.strays[instruction.address] = instruction
                elif later not in frozen and not (frozen and later in listing.stubs) and self._merge(later, registers):
                    heapq.heappush(queue, later)

    def _merge(self, address: int, registers: Registers) -> bool:
        """Whether that told us anything new."""
        if (known := self.before.get(address)) == registers:
            return False
        if known is not None:
            registers = {each: value for each in known if (value := join(known[each], registers.get(each)))}
        self.before[address] = registers
        return registers != known
