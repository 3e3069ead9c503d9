"""Older containers: they give the NPU what the vendor's did, and each way of getting one wrong is caught."""

import contextlib
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boards import FIRMWARE, exported, load, own_driver, real_driver
from bundles import DEFAULTS
from cases import CASES
from npuseal import import_model
from npuseal.errors import RefusedError
from npuseal.graph.passes import run_passes
from npuseal.nbg import parse
from npuseal.nbg import repack as repacker
from npuseal.nbg.layout import Kind, Source, Type
from npuseal.nbg.relocation import read_program
from npuseal.nbg.repack import CONTAINERS, container_for, repack
from sketches import Sketch


@pytest.fixture(scope="module")
def graph():
    """It has several commands of each engine, a shader, buffers in SRAM and a buffer of its own."""
    s = Sketch()
    x = s.input(1, 1, 12, 12)
    x = s.node("Pad", x, like=x, pads=[0, 1, 0, 0, 0, 1, 0, 0])
    x = s.node("Relu", s.node("Conv", x, s.constant(8, 3, 3, 3), strides=[2, 2]))
    x = s.node("Conv", s.node("Conv", x, s.constant(8, 8, 1, 1)), s.constant(8, 8, 3, 3))
    x = s.node("Reshape", s.node("Tanh", x, like=x), like=x, shape=[2, 36])
    return run_passes(s.graph(s.node("Softmax", s.node("Gemm", x, s.constant(10, 36), transB=1))))


@pytest.fixture(scope="module")
def original(graph):
    return exported(graph)


@pytest.mark.parametrize("version", CONTAINERS)
def test_each_container_parses_and_has_the_vendors_program(original, version):
    repacked = repack(original, version, "n")
    nbg = parse(repacked, "n")
    assert (nbg.version, nbg.is_simulation_mode, nbg.inputs) == (version, False, parse(original, "n").inputs)
    assert read_program(repacked).digest == read_program(original).digest
    assert {kind for kind, _ in read_program(repacked).operations} == {Kind.START, Kind.NN, Kind.TP, Kind.SHADER}


@pytest.mark.parametrize(
    ("version", "features"), [(0x1000F, [3, 1, 1, 0, 0, 0]), (0x10014, [0x23, 1, 0x20001, 0x408, 0, 0])]
)
def test_the_header_has_the_features_that_the_boards_driver_writes(original, version, features):
    assert list(struct.unpack_from("<6I", repack(original, version, "n"), 92)) == features


def test_each_board_gets_a_container_that_its_stock_firmware_loads():
    expected = {"sim": 0x10020, "a311d": 0x1000F, "s905d3": 0x1000F, "imx8mp": 0x10014, "stm32mp25": 0x1001E}
    assert {name: container_for(DEFAULTS.target(name)) for name in expected} == expected


def forget_offsets(sections):
    sections[Type.PATCHES][:, repacker.OFFSET] = 0


def keep_long_tp_commands(sections, version, shorten=repacker._shorten_records):  # noqa: SLF001
    long = sections[Type.TP_COMMANDS]
    shorten(sections, version)
    sections[Type.TP_COMMANDS] = np.pad(long.ravel(), (0, -long.size % 32))


def shift_as_for_the_simulator(sections, move=repacker._move_offsets):  # noqa: SLF001
    patches = sections[Type.PATCHES]
    patches[patches[:, repacker.IS_SHIFTED] == 1, repacker.OFFSET] >>= 6
    move(sections)


def patch_a_command_for_the_start(sections, move=repacker._move_offsets):  # noqa: SLF001
    start = sections[Type.OPERATIONS][0]
    start[[repacker.KIND, repacker.COMMAND]] = Kind.TP, 0
    move(sections)
    start[repacker.KIND] = Kind.START


def keeping(kind, rows, column):
    """An index that does not move with its table."""

    def join(sections, join=repacker._join_blocks):  # noqa: SLF001
        chosen = rows(sections[kind])
        before = sections[kind][chosen, column].copy()
        join(sections)
        sections[kind][chosen, column] = before

    return "_join_blocks", join


def is_buffer(patches):
    return np.isin(patches[:, repacker.SOURCE], [Source.READ_BUFFER, Source.WRITTEN_BUFFER])


TRAPS = {
    "offsets": ("_move_offsets", forget_offsets),
    "TP commands": ("_shorten_records", keep_long_tp_commands),
    "shifted fields": ("_move_offsets", shift_as_for_the_simulator),
    "the start record": ("_move_offsets", patch_a_command_for_the_start),
    "shader indexes": keeping(Type.SHADER_OPERATIONS, lambda _: slice(None), 0),
    "state indexes": keeping(Type.OPERATIONS, lambda _: slice(None), repacker.STATES),
    "buffer indexes": keeping(Type.PATCHES, is_buffer, repacker.INDEX),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_each_known_mistake_is_caught_by_the_build(original, monkeypatch, trap):
    monkeypatch.setattr(repacker, *TRAPS[trap])
    with pytest.raises(RefusedError, match=r"differs from the vendor's in|does not know how a driver relocates"):
        repack(original, 0x1000F, "n")


def edited(original, kind, row, word, value):
    section = next(each for each in parse(original, "n").sections if each.type == kind)
    data = bytearray(original)
    struct.pack_into("<I", data, section.offset + row % section.records * section.record_size + 4 * word, value)
    return bytes(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((Type.TP_COMMANDS, 0, 40, 1), "a TP command of more than 128 bytes"),
        ((Type.PATCHES, -1, 8, 1), "a patch of more than 28 bytes"),
        ((Type.OPERATIONS, 1, 6, 1), "an operation of more than 24 bytes"),
        ((Type.PATCHES, 1, repacker.OFFSET, 64), "an offset in a start-up operation"),
    ],
)
def test_what_an_old_container_cannot_hold_is_refused_by_name(original, change, message):
    with pytest.raises(RefusedError, match=f"0x0001000f cannot hold {message}\n.*nbg_version="):
        repack(edited(original, *change), 0x1000F, "n")


@given(st.sampled_from([Type.OPERATIONS, Type.PATCHES, Type.SHADER_OPERATIONS]), st.integers(0), st.data())
def test_a_damaged_record_is_read_or_refused(original, kind, row, data):
    word, value = (
        data.draw(st.integers(0, 1 if kind == 9 else 5)),
        data.draw(st.integers(0, 12) | st.integers(0, 2**32 - 1)),
    )
    damaged = edited(repack(original, 0x1000F, "n"), kind, row, word, value)
    with contextlib.suppress(RefusedError):
        parse(damaged, "n")
        assert len(repacker.as_the_simulator_reads(damaged)) == len(damaged)
        read_program(damaged)


def one_case(name):
    sketch = Sketch()
    return run_passes(sketch.graph(CASES[name](sketch)))


@pytest.mark.parametrize("patch", [8, 13])
def test_the_virtual_kernel_speaks_each_interface(patch):
    graph = one_case("Conv")
    original = exported(graph)
    assert load(own_driver(patch=patch), graph, repack(original, 0x1000F, "n"), original).status == 0


def test_a_driver_whose_buffers_overlap_is_refused():
    graph = one_case("Pad-channels")
    original = exported(graph, "s905d3")  # which has no AXI SRAM, and so uses the pool
    with pytest.raises(RefusedError, match=r"pool.* overlap"):
        load(own_driver("SHARES_MEMORY"), graph, repack(original, 0x1000F, "n"), original, "s905d3")


def test_a_driver_that_hangs_is_ended():
    graph = one_case("Erf")
    original = exported(graph)
    assert load(own_driver("HANGS"), graph, repack(original, 0x1000F, "n"), original, seconds=1).status is None


if FIRMWARE:
    LOADERS = {"6.4.6": 0x1000F, "6.4.8": 0x1000F, "6.4.11": 0x10014}
    MODELS = sorted(Path(folder).glob("*.tflite")) if (folder := os.environ.get("NPUSEAL_MODEL_CORPUS")) else []
    QUANTISED = ("ad01", "dtln_int8", "kws_dscnn", "micro_speech", "mnv1_025_128", "mnv2_ptq", "okay_nabu", "resnet8")

    def loads_on_every_driver(graph, target):
        original = exported(graph, target)
        for release, version in LOADERS.items():
            outcome = load(real_driver(release), graph, repack(original, version, "n"), original, target)
            assert outcome.status == 0, (release, outcome.stderr[-500:])

    @pytest.mark.slow
    @pytest.mark.parametrize("case", CASES)
    def test_real_drivers_relocate_every_operation_as_the_rules_say(case):
        loads_on_every_driver(one_case(case), "a311d")

    @pytest.mark.slow
    @pytest.mark.parametrize("target", ["a311d", "s905d3"])
    @pytest.mark.parametrize("model", [path for path in MODELS if path.stem in QUANTISED], ids=lambda path: path.stem)
    def test_real_drivers_relocate_the_public_models_as_the_rules_say(model, target):
        loads_on_every_driver(import_model(model, "model").graph, target)

    @pytest.mark.parametrize("trap", sorted(TRAPS.keys() - {"the start record"}))  # which no OpenVX driver submits
    def test_a_real_driver_shows_each_known_mistake(graph, original, monkeypatch, trap):
        monkeypatch.setattr(repacker, *TRAPS[trap])
        monkeypatch.setattr(repacker, "require_same_program", lambda *_: None)
        wrong = repack(original, 0x1000F, "n")
        with pytest.raises(RefusedError):  # noqa: PT012
            if load(real_driver("6.4.8"), graph, wrong, original).status != 0:
                raise RefusedError("the driver crashed on it")
