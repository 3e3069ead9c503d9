"""A kernel: a constructor of tim::vx::ops, with typed parameters, and what it computes."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from npuseal.errors import InputError
from npuseal.graph.model import Array

Argument = int | float | tuple[int, ...]
Meaning = Callable[..., Array | list[Array]]

INTEGERS = {
    "bool": range(2),
    "int": range(-(2**31), 2**31),
    "int32_t": range(-(2**31), 2**31),
    "uint32_t": range(2**32),
}
SEQUENCE = re.compile(r"(?:const )?std::(?:array|vector)<(\w+)(?:, (\d+))?>&?")


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


@dataclass(frozen=True)
class Parameter:
    type: str  # as the vendor's header spells it, since the bridge must have the same symbol
    name: str
    fixed: str = ""  # a C++ expression. Without one, the program's table holds the value

    @classmethod
    def parse(cls, declaration: str) -> "Parameter":
        """From `TYPE NAME` or `TYPE NAME = VALUE`."""
        declared, _, fixed = declaration.partition(" = ")
        kind, _, name = declared.rpartition(" ")
        return cls(kind, name, fixed)

    def words(self, value: Argument) -> list[int]:
        """As native/src/words.h reads them. The parameter's type decides how, never the value's."""
        if sequence := SEQUENCE.fullmatch(self.type):
            element, length = sequence.groups()
            if isinstance(value, tuple) and length in {None, str(len(value))}:
                return [len(value)] * (length is None) + [self._integer(element, each) for each in value]
        elif self.type != "float":
            return [self._integer(self.type, value)]
        elif not isinstance(value, tuple) and abs(value) < 2**128 - 2**103:
            return [float_bits(value)]
        raise self._mismatch(value)

    def _integer(self, kind: str, value: Argument) -> int:
        if not isinstance(value, int) or value not in INTEGERS[kind]:
            raise self._mismatch(value)
        return value & 0xFFFFFFFF

    def _mismatch(self, value: Argument) -> InputError:
        return InputError(f"the kernel parameter {self.name}: expected {self.type}, found {value!r}")


@dataclass(frozen=True)
class Kernel:
    """Sealed plans name kernels and their parameters, so once released, neither changes: add another kernel."""

    name: str  # the class, then `_` and a suffix where one class has several
    parameters: tuple[Parameter, ...]
    meaning: Meaning  # takes real operands by position, in NumPy's order of axes, and the arguments by name

    @property
    def cpp_class(self) -> str:
        return self.name.partition("_")[0]

    @property
    def id(self) -> int:
        """In the table, so that a program stops if a row is not for the constructor that reads it."""
        return zlib.crc32(self.name.encode())

    def words(self, arguments: Mapping[str, Argument]) -> Iterator[int]:
        variable = [parameter for parameter in self.parameters if not parameter.fixed]
        if (names := sorted(parameter.name for parameter in variable)) != sorted(arguments):
            raise InputError(f"the kernel {self.name}: expected the arguments {names}, found {sorted(arguments)}")
        for parameter in variable:
            yield from parameter.words(arguments[parameter.name])


def kernel(name: str, *declarations: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a kernel as its header does, on the function that gives its meaning."""
    return lambda meaning: Kernel(name, tuple(map(Parameter.parse, declarations)), meaning)
