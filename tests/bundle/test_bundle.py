import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import DEFAULTS, flipped, resealed, verified
from graphs import graph_from
from nbg_files import TensorSpec, build_nbg
from npuseal.bundle import archive
from npuseal.bundle.seal import open_bundle
from npuseal.bundle.verify import verify
from npuseal.errors import NpusealError, RefusedError
from npuseal.nbg.contract import check_nbg
from npuseal.policy import parse_policy


@pytest.fixture(scope="module")
def data(built):
    return built.bundle().read_bytes()


def test_standard_tools_open_it(built, project):
    listing = project.run("tar", "-xvf", built.bundle()).stdout.split()
    assert listing[:5] == ["manifest.json", "SHA256SUMS", "graph.nb", "bin/run", "bin/compile"]
    assert project.run("sha256sum", "-c", "SHA256SUMS").stdout.count(": OK") == len(listing) - 1


def test_verify_says_where_it_ran(built):
    assert "on the simulator, not on hardware" in built.npuseal("verify", built.bundle()).stdout
    assert json.loads(built.npuseal("verify", built.bundle(), "--json").stdout)["digest"] == built.digest()


def test_verify_tells_refusal_from_unreadable_input(data, project):
    altered = project.write("altered.tar", flipped(data, len(data) // 2))
    assert json.loads(project.npuseal("verify", altered, "--json", status=1).stdout)["verdict"] == "refused"
    assert "expected a bundle" in project.npuseal("verify", "SConstruct", status=2).stderr
    assert "cannot be read" in project.npuseal("verify", "absent.tar", status=2).stderr


def test_every_byte_of_the_headers_and_the_manifest_counts(data):
    for offset in [*range(4096), *range(len(data) - 1600, len(data), 7)]:
        with pytest.raises(RefusedError):
            open_bundle(flipped(data, offset), "b.tar")


@given(st.data())
def test_any_changed_removed_or_added_bytes_are_refused(data, draws):
    start = draws.draw(st.integers(0, len(data)))
    changed = data[:start] + draws.draw(st.binary(max_size=3)) + data[start + draws.draw(st.integers(0, 600)) :]
    if changed != data:
        with pytest.raises(NpusealError):
            open_bundle(changed, "b.tar")


def repacked(members):
    return b"".join(archive.pack(members))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data, members: data + bytes(512), "after the last file"),
        (lambda data, members: data[:-1], "after the last file"),
        (lambda data, members: data[:5000], "cut short"),
        (lambda data, members: data[:-1024] + repacked({"graph.nb": members["graph.nb"]}), "graph.nb twice"),
        (lambda data, members: repacked(members | {"extra": b""}), "extra is not in the manifest"),
        (lambda data, members: repacked(members | {"../up": b""}), "not as npuseal writes it"),
        (lambda data, members: repacked(dict(list(members.items())[:-1])), "is missing"),
        (lambda data, members: repacked(dict(reversed(members.items()))), "first file is not manifest.json"),
        (lambda data, members: repacked(members | {"SHA256SUMS": b""}), "disagree"),
        (lambda data, members: data.replace(b'"format":3', b'"format":9', 1), "format 9.*\nUpgrade"),
        (lambda data, members: repacked(members | {"manifest.json": b" %b" % members["manifest.json"]}), "canonical"),
    ],
)
def test_a_changed_archive_is_refused(data, change, message):
    with pytest.raises(RefusedError, match=message):
        open_bundle(change(data, archive.unpack(data, "b.tar")), "b.tar")


@pytest.mark.parametrize(
    ("files", "claims", "message"),
    [
        ({"graph.nb": lambda nbg: flipped(nbg, 3000)}, {}, "CRC"),
        ({"graph.json": lambda text: text.replace(b"0.03125", b"0.0625")}, {}, "does not match the graph"),
        (
            {"graph.json": lambda text: text.replace(b"[481]", b"[480]", 1)},
            {},
            r"Erf 'y': expected \[480\], found \[481\]",
        ),
        ({"graph.json": lambda text: text.replace(b'"name":"x"', b'"name":"z"')}, {}, "one definition"),
        ({"bin/run": lambda binary: binary.replace(b"dup2\0", b"fork\0")}, {}, "it imports fork"),
        ({"bin/run": lambda binary: binary + b"\0"}, {}, "no pass for this binary"),
        ({"bin/run": b"#!/bin/sh"}, {}, "expected an ELF file"),
        ({"bin/compile": None}, {}, "missing.*bin/compile"),
        ({"bin/extra": b""}, {}, "no place in a bundle: bin/extra"),
        ({"vectors/observed.bin": lambda codes: flipped(codes, 9)}, {}, "do not show a passed qualification"),
        ({"vectors/inputs.bin": b""}, {}, "do not fit its graph"),
        ({}, {"graph": "erf-mask"}, "does not describe this graph"),
        ({}, {"origin": "no-kernel-sdk"}, "origin is no-kernel-sdk"),
    ],
)
def test_right_hashes_do_not_excuse_wrong_contents(data, files, claims, message):
    assert verified(resealed(data)).bundle.digest == verified(data).bundle.digest
    with pytest.raises(RefusedError, match=message):
        verified(resealed(data, files, **claims))


INPUT = {"dims": (481,), "dtype": "uint8", "scale": 1 / 32, "zero_point": 128}


def nbg_with(product=0x15, version=0x10020, inputs=(INPUT,)):
    outputs = [TensorSpec(**INPUT | {"scale": 1 / 128})]
    return build_nbg(version=version, product=product, inputs=[TensorSpec(**each) for each in inputs], outputs=outputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"product": 0x88}, "expected product 0x00000015 .* found 0x00000088"),
        ({"version": 0x20000}, "expected NBG version 0x00010020 .* found 0x00020000"),
        ({"inputs": [INPUT, INPUT]}, "expected 1 inputs, found 2"),
        ({"inputs": [INPUT | {"dims": (480,)}]}, r"input 0 \(x\): expected uint8\[481\].*found uint8\[480\]"),
        ({"inputs": [INPUT | {"dims": (1, 481)}]}, r"found uint8\[481, 1\]"),
        ({"inputs": [INPUT | {"dtype": "int8"}]}, "found int8"),
        ({"inputs": [INPUT | {"scale": 0.031250004}]}, "scale 0.031250004"),
        ({"inputs": [INPUT | {"zero_point": 127}]}, "zero point 127"),
    ],
)
def test_an_nbg_is_held_to_its_target_and_graph(change, message):
    contract = (graph_from(), DEFAULTS.target("sim"))
    assert check_nbg(nbg_with(inputs=[INPUT | {"dims": (481, 1)}]), "n", *contract).product == 0x15
    with pytest.raises(RefusedError, match=message):
        check_nbg(nbg_with(**change), "n", *contract)


def test_only_a_board_that_may_choose_its_nbg_version_does():
    graph, board, data = graph_from(), DEFAULTS.target("stm32mp25"), nbg_with(version=0x20000)
    assert check_nbg(data, "n", graph, board, "device").version == 0x20000
    with pytest.raises(RefusedError, match="expected NBG version"):
        check_nbg(data, "n", graph, board, "imported")
    with pytest.raises(RefusedError, match="expected NBG version 0x00020000"):
        check_nbg(nbg_with(product=0x1000000E), "n", graph, DEFAULTS.target("wave"), "device")


def test_only_the_build_takes_a_sealed_report_on_trust_and_only_under_the_same_policy(built):
    bundle, sim = open_bundle(built.bundle().read_bytes(), "b.tar"), DEFAULTS.target("sim")
    strict = parse_policy([("own.toml", b'[rules.forbidden-strings]\nforbidden = ["libtim-vx"]')])
    with pytest.raises(RefusedError, match="forbidden-strings"):
        verify(bundle, sim, lambda _: strict, is_own=True)
    older = sim.model_copy(update={"abi": sim.abi.model_copy(update={"symbol_versions": {"GLIBC": "2.0"}})})
    verify(bundle, older, DEFAULTS.policy, is_own=True)
    with pytest.raises(RefusedError, match="symbol-versions"):
        verify(bundle, older, DEFAULTS.policy)
