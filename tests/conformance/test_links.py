"""What `verify` makes of a bundle's sealed vectors and of its compiler's log."""

import json

import pytest

from bundles import flipped, resealed, verified
from npuseal.backend.chip import profile
from npuseal.backend.chip.arithmetic import choose_arithmetic
from npuseal.backend.chip.reference import Reference
from npuseal.bundle.evidence import Evidence
from npuseal.conformance import qualification
from npuseal.conformance.user_vectors import all_vectors
from npuseal.errors import RefusedError
from npuseal.schema import parse_json
from projects import REPOSITORY
from sketches import Sketch


def test_each_link_has_a_result_and_a_place(built):
    links = json.loads(built.npuseal("verify", built.bundle(), "--json").stdout)["links"]
    assert [(each["link"], each["result"], each["obtained_on"]) for each in links] == [
        ("translation", "exact", "host"),
        ("quantisation", "exact", "host"),
        ("rounding", "within", "host"),
        ("compilation", "exact", "shipped"),
    ]


def test_vectors_that_agree_with_each_other_and_not_with_the_graph_are_refused(built):
    spoiled = {f"vectors/{name}.bin": lambda codes: flipped(codes, 7) for name in ("expected", "observed")}
    with pytest.raises(RefusedError, match="its vectors do not follow from its graph: 1 of 2,886 bytes differ"):
        verified(resealed(built.bundle().read_bytes(), spoiled))


def test_a_log_that_cannot_be_matched_to_the_nodes_is_a_finding(project):
    spoil = f"import {profile.__name__} as profile\nprofile._nodes_by_id = lambda *_: {{}}\n"
    project.write("SConstruct", spoil + (REPOSITORY / "SConstruct").read_text())
    assert "unknown-engines: the compiler's log could not" in project.scons("graph=erf_mask", status=1).stderr
    assert "compilation   NOT JUDGED" in project.scons("graph=erf_mask", "accept=unknown-engines").stdout


def test_a_stored_pass_that_compared_nothing_is_read_as_unjudged():
    stored = {"format": 1, "bundle": "0" * 64, "time": "t", "mode": "stream", "verdict": "pass", "device": "d"}
    assert parse_json(Evidence, json.dumps(stored | {"ran_on": "device"}).encode(), "e").verdict == "unjudged"


@pytest.mark.parametrize("only_maximum_shows", [False, True])
def test_a_large_graph_gets_two_vectors_unless_they_show_nothing(monkeypatch, only_maximum_shows):
    monkeypatch.setattr(qualification, "is_large", lambda _: True)
    s = Sketch()
    x = s.input(1, 1, 30, 30)
    if only_maximum_shows:
        x = s.node("Clip", s.node("GlobalAveragePool", x, like=x), like=x, min=3.5)
    graph = s.graph(s.node("Neg", x, like=x))
    reference = Reference(graph, choose_arithmetic(graph, None, None))
    names, _ = qualification.more_vectors(reference, all_vectors(graph))
    assert ("maximum" in names, len(names) == 2) == (only_maximum_shows, not only_maximum_shows)
