"""The page, as a real browser reads it."""

import contextlib
import itertools
import json
import lzma
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from browser import chromium
from bundles import flipped, resealed, verified
from graphs import UNPINNED
from models import Net
from npuseal.backend.chip.arithmetic import choose_arithmetic
from npuseal.bundle.evidence import Evidence
from npuseal.bundle.manifest import Qualification
from npuseal.bundle.seal import open_bundle
from npuseal.cli import commands
from npuseal.conformance.comparison import compare
from npuseal.execution.evidence import write_evidence
from npuseal.graph.model import Graph, Node, Tensor
from npuseal.graph.storage import graph_files
from npuseal.report import drawing
from npuseal.schema import canonical, sha256
from projects import Folder
from stored import FORMATS

HOSTILE = "</title></text></svg><img src=bait.png><script>window.ran=1</script>\"'&amp;"
TIMES = {"mean": 2000.0, "p50": 1000.0, "p95": 3000.0, "p99": 4000.0}
SIM = "toolchains/targets/sim.toml"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def erf(built, project):
    shutil.copy(built.bundle(), project / "b.tar")
    return project


@pytest.fixture(scope="module")
def contract(built, tmp_path_factory):
    """erf_mask's NBG, imported with no vectors, and with a hostile name for its input."""
    folder = Folder.create(tmp_path_factory.mktemp("contract"))
    shutil.copy(built / "build/sim/erf_mask/graph.nb", folder / "erf.nb")
    npuseal(folder, "nbg", "erf.nb", "--to-graph", "mask")
    folder.edit("graphs/mask/graph.yaml.j2", "input0", json.dumps(HOSTILE))
    folder.scons("graph=mask", "nbg=erf.nb")
    shutil.copy(folder.bundle("mask"), folder / "b.tar")
    return folder


def npuseal(project, *arguments, status=0):
    with contextlib.chdir(project.root):
        result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def report(project, status=0):
    npuseal(project, "report", "b.tar", "-o", "page.html", status=status)
    return project / "page.html"


def record(project, **facts):
    """Evidence as a file could hold it. No device is needed to see how the page reads one."""
    digest = sha256((project / "b.tar").read_bytes())
    usual = {
        "bundle": digest,
        "time": "2030-01-01T00:00:00Z",
        "verdict": "pass",
        "ran_on": "device",
        "device": "a board",
    }
    write_evidence(project / "b.tar.evidence", Evidence(**usual | facts))


def requests(tab):
    return [event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")]


def test_the_page_describes_its_bundle_and_loads_nothing(erf, tab):
    checked, page = verified((erf / "b.tar").read_bytes()), report(erf)
    tab.open(page)
    order = tab.evaluate("[...document.querySelectorAll('section')].map(e => e.id)")
    assert order == [
        "verdict",
        "unproven",
        "origin",
        "graph",
        "losses",
        "cycles",
        "nbg",
        "policy",
        "errors",
        "evidence",
    ]
    assert tab.text("#digest") == checked.bundle.digest
    assert tab.text("#verdict h2") == "Verified, and qualified on the simulator only"
    assert "would take it. Grounds: on the simulator, not on hardware" in tab.text("#approval")
    unproven = tab.text("#unproven")
    assert all(gap in unproven for gap in ("works on hardware", "proven: Erf", "interface library", "policy cannot"))
    assert not any(gap in unproven for gap in ("imported", "waived", "Exact results", "failed run"))
    assert "That it is exact on hardware. It equals the chip's reference on the vendor's simulator." in unproven
    assert "oracle" not in tab.text("main")
    assert "There is no evaluation" in tab.text("#losses")
    assert tab.texts("#graph .label") == ["x", "Erf", "y"]
    assert set(tab.texts("#policy .rule")) == {r.rule for each in checked.reports.values() for r in each.results}
    assert tab.texts("#histogram td.n") == ["2,886", "0"]
    shares = tab.evaluate("[...document.querySelectorAll('.map rect')].map(e => parseFloat(e.getAttribute('width')))")
    size = len(checked.bundle.member("graph.nb"))
    assert shares == pytest.approx([100 * region.size / size for region in checked.nbg.regions], abs=0.001)
    assert requests(tab) == [page.as_uri()]
    assert tab.heard("Log.entryAdded") == []  # such as a style that the page's own policy blocked
    assert page.read_bytes() == report(erf).read_bytes()


def test_markup_that_slipped_in_would_be_seen_and_blocked(erf, tab):
    page = report(erf)
    page.write_text(page.read_text().replace("<main>", f"<main>{HOSTILE}"))
    tab.open(page)
    assert tab.evaluate("window.ran") is None
    assert (erf / "bait.png").as_uri() in requests(tab)
    assert [event["blockedReason"] for event in tab.heard("Network.loadingFailed")] == ["csp"]


def test_an_unqualified_import_says_so_and_its_names_stay_text(contract, tab):
    page = report(contract)
    tab.open(page)
    assert tab.text("#verdict h2") == "Verified, but NOT QUALIFIED"
    assert "would refuse it" in tab.text("#approval")
    assert all(gap in tab.text("#unproven") for gap in ("without a run", "It was imported", "no reference"))
    assert tab.texts("#cycles, .chart") == []
    assert "Nothing was compared" in tab.text("#errors")
    assert tab.text("#graph .opaque .label") == "NBG"
    assert tab.texts(".tensors code")[0] == HOSTILE
    assert tab.text("#graph .input title").startswith(HOSTILE)
    assert tab.texts("script, img") == []
    assert requests(tab) == [page.as_uri()]


def test_evidence_stays_text_and_the_page_fits_a_phone_and_paper(erf, tab):
    summary = {HOSTILE: "\N{RIGHT-TO-LEFT OVERRIDE}" + "w" * 300}
    record(erf, mode="bench", device=HOSTILE, time="<b>", summary=summary, measurements={"run_us": TIMES})
    record(erf, mode="bench", device="another", measurements={"run_us": {"p50": HOSTILE}})
    tab.open(report(erf), width=360)
    assert tab.texts("script, img, b") == []
    assert tab.texts("#timings h3") == [f"On {HOSTILE}, at <b>"]
    assert (tab.text("#evidence dt"), tab.text("#evidence dd")) == (HOSTILE, "\\u202e" + "w" * 300)
    overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
    assert tab.evaluate(overflow) == 0
    tab.open(erf / "page.html", width=700).call("Emulation.setEmulatedMedia", media="print")
    printed = tab.evaluate(overflow)
    tab.call("Emulation.setEmulatedMedia", media="")
    assert printed == 0


def test_simulator_timings_are_labelled_and_prove_no_speed(erf, tab):
    measured = json.loads(npuseal(erf, "run", "b.tar", "bench", "--frames", "20", "--json"))["measurements"]
    tab.open(report(erf))
    assert "say nothing about hardware" in tab.text("#timings")
    assert f"{measured['run_us']['p50']:,.1f}" in tab.texts("#timings td")
    assert "No bench or soak has passed on a device" in tab.text("#unproven")


def test_only_this_bundles_passes_on_a_device_lift_a_caveat(erf, tab):
    comparison = verified((erf / "b.tar").read_bytes()).bundle.manifest.qualification.comparison
    record(erf, mode="qualify", comparison=comparison, bundle="0" * 64)
    record(erf, mode="qualify", verdict="failed")
    record(erf, mode="qualify")
    record(erf, mode="build", summary={"sandbox": "docker"})
    tab.open(report(erf))
    assert all(gap in tab.text("#unproven") for gap in ("That it works on hardware", "1 failed run"))
    assert all(fact in tab.text("#evidence") for fact in ("sandboxdocker", "1 file for another digest"))

    record(erf, mode="bench", measurements={"run_us": TIMES})
    tab.open(report(erf))
    assert all(gap in tab.text("#unproven") for gap in ("has not passed qualify", "No soak has passed"))
    assert "say nothing" not in tab.text("#timings")

    record(erf, mode="qualify", comparison=comparison)
    tab.open(report(erf))
    assert tab.text("#verdict h2") == "Verified, and qualified on hardware"
    assert "Grounds: on a board" in tab.text("#approval")
    assert "hardware" not in tab.text("#unproven")

    record(erf, mode="stream", verdict="wrong")
    tab.open(report(erf))
    assert tab.text("#verdict.bad h2") == "Verified, but it gave WRONG VALUES"
    assert "would refuse it" in tab.text("#approval")


def test_the_page_agrees_with_approve_about_a_pin(erf, tab):
    data = (erf / "b.tar").read_bytes()
    files = dict.fromkeys(("plan.json", "plan.bin", "bin/compile", "policy/compile.json", "vectors/observed.bin"))
    files |= dict.fromkeys(("arithmetic.json", "profile.json"))
    manifest = verified(data).bundle.manifest
    never_ran = Qualification(ran_on=None, reason="no simulator", vectors=manifest.qualification.vectors)
    erf.write("b.tar", resealed(resealed(data, files), origin="imported", qualification=never_ran))
    erf.edit(SIM, "[chip]", 'needs_device_evidence = true\nproven_operations = ["Erf"]\n[chip]')
    npuseal(erf, "keygen", "--out", "k")
    for pins, status, words in (
        ("", 1, "does not pin its NBG"),
        (f'pins: {{sim: "{manifest.nbg.sha256}"}}', 0, "not run; its NBG is the one that the graph pins"),
    ):
        erf.write("graphs/erf_mask/graph.yaml.j2", UNPINNED + pins)
        assert words in npuseal(erf, "approve", "b.tar", "--key", "k.key", status=status)
        assert words in tab.open(report(erf)).text("#approval")
        assert "proven: Erf" not in tab.text("#unproven")


def test_errors_within_the_tolerance_are_counted(erf, tab):
    data = (erf / "b.tar").read_bytes()
    bundle = verified(data).bundle
    graph, expected = bundle.graph.replace(tolerance=3), bytes(bundle.member("vectors/expected.bin"))
    observed = bytearray(expected)
    observed[0] += 1
    observed[481] += 3
    arithmetic = choose_arithmetic(graph, None, None)
    found = {"comparison": compare(graph, expected, observed), "unmodelled": arithmetic.unmodelled, "inner": ("t",)}
    files = graph_files(graph) | {"vectors/observed.bin": bytes(observed), "arithmetic.json": canonical(arithmetic)}
    claim = bundle.manifest.qualification.model_copy(update=found)
    erf.write("b.tar", resealed(data, files, qualification=claim))
    tab.open(report(erf))
    assert "That every node is exact. It was held to the ideal result for 1 node" in tab.text("#unproven")
    assert "1 inner tensor compared too" in tab.text("#against")
    assert "an error of 3 codes in every value. The largest seen is 3." in tab.text("#unproven")
    assert tab.texts("#histogram tbody td:not(:last-child)") == ["0", "2,884", "1", "1", "2 to 3", "1"]
    assert tab.texts("#vectors td")[:6] == ["minimum", "1", "3", "zero-point", "1", "1"]


def test_a_tolerance_that_no_run_may_use_is_no_caveat(erf, tab):
    data = (erf / "b.tar").read_bytes()
    erf.write("b.tar", resealed(data, graph_files(verified(data).bundle.graph.replace(tolerance=3))))
    assert "Exact results" not in tab.open(report(erf)).text("#unproven")
    assert tab.text("#errors h2") == "Error against the chip's reference tolerance: 0 codes"


def test_an_old_bundle_was_held_to_the_oracle(project, tab):
    project.write("b.tar", lzma.decompress((FORMATS / "1/bundle.tar.xz").read_bytes()))
    assert "The chip's own rounding. It was held to the oracle's" in tab.open(report(project)).text("#unproven")
    assert tab.text("#errors h2").startswith("Error against the oracle")
    assert tab.texts("#cycles, #against, #warnings") == []


def test_warnings_come_right_after_the_verdict(erf, tab):
    erf.write("b.tar", resealed((erf / "b.tar").read_bytes(), warnings=("it is slow", HOSTILE)))
    assert tab.open(report(erf)).texts("#verdict + #warnings p") == ["it is slow", HOSTILE]


def evaluated_chain(project, blocks):
    """A float model with three nodes for each block, sealed and evaluated. Returns what `evaluate` printed."""
    net = Net()
    x = net.input("x", [1, 4, 4, 4])
    for number in range(blocks):
        y = net.node("Conv", x, net.weights(4, 4, 1, 1), net.weights(4), name=f"{HOSTILE * 9}{number}")
        x = net.node("Add", x, net.node("Tanh", y))
    project.write("m.onnx", net.model(x).SerializeToString())
    np.savez(project / "d.npz", x=np.float32(net.random.normal(0, 1, (8, 4, 4, 4))))
    project.scons("model=m.onnx", "calibrate=d.npz", "target=imx8mp")
    shutil.copy(project.bundle("m", "imx8mp"), project / "b.tar")
    return json.loads(npuseal(project, "evaluate", "b.tar", "--model", "m.onnx", "--data", "d.npz", "--json"))


@pytest.mark.parametrize("blocks", [2, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_the_charts_show_each_layer_to_scale_and_fit_a_phone(project, tab, blocks):
    def boxes(selector):
        return tab.evaluate(
            f"[...document.querySelectorAll('{selector}')].map(e => e.getBoundingClientRect().toJSON())"
        )

    found = evaluated_chain(project, blocks)
    older = {key: value for key, value in found.items() if key not in {"bundle", "evidence"}} | {"layers": []}
    record(project, mode="evaluate", verdict="measured", ran_on=None, time="2000-01-01T00:00:00Z", measurements=older)
    layers = json.loads(npuseal(project, "profile", "b.tar", "--json"))["layers"]
    tab.open(report(project), width=360)
    assert tab.texts("script, img") == []
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert "nothing ran on the simulator or on hardware" in tab.text("#losses")
    assert "Grounds: on the simulator" in tab.text("#approval")

    engines = tab.evaluate("[...document.querySelectorAll('#cycles rect')].map(e => e.classList[0])")
    assert engines == [each["engine"] for each in layers]
    heights, cycles = np.array([box["height"] for box in boxes("#cycles rect")]), [each["cycles"] for each in layers]
    assert heights / heights.max() == pytest.approx(np.divide(cycles, max(cycles)), abs=0.01)
    heights = [box["height"] for box in boxes("#losses rect.own")]
    assert len(heights) == 3 * blocks
    assert np.corrcoef(heights, [each["own_snr_db"] for each in found["layers"]])[0, 1] < -0.999
    for chart in ("#losses", "#cycles"):
        labels = boxes(f"{chart} text:not(.level)")
        assert all(one["right"] <= other["left"] for one, other in itertools.pairwise(labels))
    nodes = open_bundle((project / "b.tar").read_bytes(), "b.tar").graph.nodes
    assert len(tab.texts("#graph details tbody tr")) == (len(nodes) if blocks == 50 else 0)


def test_an_evaluation_that_cannot_be_read_is_an_error(erf):
    record(erf, mode="evaluate", verdict="measured", ran_on=None, measurements={"layers": HOSTILE})
    assert "its newest evaluation" in npuseal(erf, "report", "b.tar", "-o", "page.html", status=2)


def test_a_breach_of_policy_is_refused_until_it_is_waived(erf, tab):
    stricter = 'extends = "run"\n[rules]\nforbidden-strings.add.forbidden = ["graph.nb"]\n'
    erf.write("policy/run.toml", stricter)
    tab.open(report(erf, status=1))
    assert tab.text("#verdict h2") == "Refused"
    assert "forbidden-strings (fail)" in tab.text("#verdict pre")
    assert tab.texts("#graph, #policy, .pass") == []

    erf.write("policy/run.toml", f'{stricter}[[waivers]]\nrule = "forbidden-strings"\nreason = "<b>It must</b>"')
    tab.open(report(erf))
    assert "The rule forbidden-strings, for run. It is waived: <b>It must</b>" in tab.texts("#unproven li")
    assert "graph.nb" in tab.text("#policy tbody tr:first-child .waiver")


def test_no_page_is_written_from_what_cannot_be_read(erf):
    data = (erf / "b.tar").read_bytes()
    assert "would replace a file that is no page" in npuseal(erf, "report", "b.tar", "-o", "./b.tar", status=2)
    assert "found a folder" in npuseal(erf, "report", "b.tar", "-o", ".", status=2)
    erf.write("b.tar.evidence/torn.json", "{")
    assert not report(erf, status=2).exists()
    erf.write("b.tar", flipped(data, data.index(b"VPMN")))
    assert not report(erf, status=1).exists()


def tangle(seed, nodes, ports):
    """Each node adds two earlier tensors."""
    chance = random.Random(seed)
    names, made = [f"in{index}" for index in range(ports)], []
    for index in range(nodes):
        reads = (names[index % len(names)] if index < ports else names[-1], chance.choice(names))
        names.append(f"t{index}")
        made.append(Node(name=names[-1], op="Add", inputs=reads, outputs=(names[-1],), attributes={}))
    tensors = tuple(Tensor(name=name, dtype="float16", shape=(4,)) for name in names)
    ends = {"inputs": tuple(names[:ports]), "outputs": tuple(names[-ports:])}
    return Graph(name="g", tensors=tensors, nodes=tuple(made), tolerance=0, **ends)


@pytest.mark.parametrize(("nodes", "ports", "boxes"), [(9, 3, 15), (40, 6, 52), (41, 1, 13), (600, 7, 14)])
def test_boxes_stay_few_apart_and_in_the_picture(nodes, ports, boxes):
    for seed in range(5):
        picture = drawing.draw(tangle(seed, nodes, ports))
        assert len(picture.boxes) == boxes
        assert ("Too many nodes" in picture.caption) == (nodes > 40)
        for box in picture.boxes:
            assert box.width / 2 <= box.x <= picture.width - box.width / 2
            assert box.y + drawing.HEIGHT <= picture.height
        for one, other in itertools.combinations(picture.boxes, 2):
            assert one.row != other.row or abs(one.x - other.x) > drawing.WIDTH


def test_every_arrow_leads_back_to_the_node_that_made_its_tensor():
    def maker(box):
        return maker(*box.sources) if box.kind == "lane" else box.tooltip.split()[0].rstrip(":")

    graph = tangle(0, 30, 3)
    drawn = {maker(box): set(map(maker, box.sources)) for box in drawing.draw(graph).boxes if box.kind == "node"}
    assert drawn == {node.name: set(node.inputs) for node in graph.nodes}
