"""What a TIM-VX and a driver say of themselves in their machine code."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from binaries import NATIVE, compiled
from board_libraries import driver_library, tim_vx_library
from npuseal.errors import InputError
from npuseal.policy.driver import Compatibility, check_compatibility, newest_nbg_version
from npuseal.policy.elf import parse_elf
from npuseal.targets.target import Abi

VTABLES = Abi().vtables


def elf(data):
    return parse_elf(data, "library")


@pytest.mark.parametrize("flags", ["-O0", "-O1", "-O2", "-Os"])
@pytest.mark.parametrize("newest", [0x1000F, 0x10020])
def test_the_newest_version_is_read_however_the_check_was_compiled(newest, flags):
    assert newest_nbg_version(elf(driver_library(newest, flags))) == newest


def test_the_comparison_is_believed_rather_than_the_message():
    assert newest_nbg_version(elf(driver_library(0x10020, condition="header[1] >= NEWEST"))) == 0x1001F


@pytest.mark.parametrize(
    "condition", ["header[1] != NEWEST", "header[1] < NEWEST", "header[1] > header[3]", "header[1] > NEWEST || *header"]
)
def test_another_kind_of_check_is_not_guessed_at(condition):
    assert newest_nbg_version(elf(driver_library(0x10020, condition=condition))) is None


def test_other_libraries_have_no_version():
    assert newest_nbg_version(elf(compiled("-shared"))) is None
    assert newest_nbg_version(elf(compiled(compiler=NATIVE))) is None


@given(st.lists(st.tuples(st.integers(-60, 60), st.integers(0, 255)), max_size=6))
def test_damaged_code_gives_a_number_or_nothing(changes):
    data = bytearray(driver_library(0x1000F))
    check = next(each.address for each in elf(bytes(data)).symbols if each.name == "readBinHeader")
    for offset, value in changes:
        data[check + 60 + offset] = value
    with contextlib.suppress(InputError):
        assert isinstance(newest_nbg_version(elf(bytes(data))), int | None)


def test_libraries_that_suit_the_runner():
    found = check_compatibility(elf(tim_vx_library()), elf(driver_library(0x10020)), VTABLES, 0x10020)
    assert found == Compatibility()


def test_both_mismatches_are_given_with_both_versions():
    found = check_compatibility(elf(tim_vx_library(is_new=False)), elf(driver_library(0x1000F)), VTABLES, 0x10020)
    tim_vx, driver = found.problems
    assert all(text in tim_vx for text in ("1.1.57", "1.2.22", "Graph::Run is at 64, not 72", "sdk=DIR"))
    assert all(text in driver for text in ("up to 0x0001000f", "is 0x00010020", "nbg_version="))


@pytest.mark.parametrize("is_found", [True, False])
def test_what_cannot_be_read_is_not_checked(is_found):
    library = elf(compiled("-shared")) if is_found else None
    found = check_compatibility(library, library, VTABLES, 0x10020)
    assert (found.problems, len(found.not_checked)) == ((), 2)
    assert check_compatibility(library, library, None, None) == Compatibility()
