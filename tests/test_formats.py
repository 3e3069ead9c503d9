"""What a release stored must open whole in every later one. Never change a sample; add a folder for a new format."""

import hashlib
import json
import lzma
import shutil

import numpy as np
import pytest

from npuseal.execution.evidence import read_evidence
from npuseal.sdk.evidence import parse_evidence
from npuseal.sdk.review import parse_review
from projects import Folder
from stored import FORMATS, GRAPHS, RELEASES, unpacked


@pytest.fixture
def stored(tmp_path):
    """One file of each kind that has format 1, as a project, with its bundle and pack uncompressed."""
    folder = Folder.create(shutil.copytree(FORMATS / "1", tmp_path / "stored"))
    for name in ("bundle.tar", "pack.tar"):
        folder.write(name, lzma.decompress((folder / f"{name}.xz").read_bytes()))
    return folder


def test_a_bundle_is_verified_and_run_and_its_evidence_read(stored):
    digest = hashlib.sha256((stored / "bundle.tar").read_bytes()).hexdigest()
    evidence = read_evidence(stored / "bundle.tar.evidence")
    assert {(each.bundle, each.mode) for each in evidence} == {(digest, "build"), (digest, "stream")}
    assert json.loads(stored.npuseal("verify", "bundle.tar", "--json").stdout)["digest"] == digest
    assert "0 of 2,886 bytes differ" in stored.npuseal("run", "bundle.tar", "qualify").stdout
    assert "Replayed" in stored.npuseal("run", "bundle.tar", "stream", "--frames", "2", "--replay", "pack.tar").stdout


def test_its_approval_and_trust_file_still_publish_it(stored):
    stored.npuseal("image", "new", "root")
    stored.npuseal("publish", "bundle.tar", "--image", "root")
    assert (stored / "root/opt/npuseal/erf_mask/current/bin/run").exists()


def test_a_published_image_passes_an_audit(stored):
    stored.npuseal("image", "new", "root")
    stored.run("tar", "-xpf", "published.tar.xz", "-C", "root")
    assert "erf_mask" in stored.npuseal("audit", "root").stdout


def test_graph_target_and_policy_files_build(stored):
    assert "0 of 2,886 bytes differ" in stored.scons("graph=stored", "target=board").stdout
    stored.npuseal("policy", "build/board/stored/bin/run", "--policy", "own")


def test_an_sdks_contract_and_evidence_are_read(stored):
    contract, evidence = ((stored / name).read_bytes() for name in ("sdk-contract.toml", "sdk-evidence.json"))
    assert parse_review(contract, "contract").format == 1
    assert parse_evidence(evidence, "evidence").verdict == "statically qualified"


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return unpacked(request.param, tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("graph", GRAPHS)
def test_every_kind_of_bundle_is_verified_and_runs(release, graph):
    assert "passed on the vendor's simulator" in release.npuseal("run", release.bundle(graph), "qualify").stdout


@pytest.mark.slow
def test_every_kind_of_bundle_is_published_on_its_stored_approval(release):
    release.npuseal("image", "new", "fresh")
    release.npuseal("publish", *map(release.bundle, GRAPHS), "--image", "fresh")
    assert set(json.loads(release.npuseal("audit", "fresh", "--json").stdout)["record"]["graphs"]) == set(GRAPHS)


@pytest.mark.slow
def test_an_image_with_two_versions_passes_its_audit_and_rolls_back(release):
    assert f"{release.digest('table')} (2 published)" in release.npuseal("audit", "root").stdout
    assert release.digest("table-1") in release.npuseal("rollback", "table", "--image", "root").stdout
    assert "passed" in release.npuseal("run", "--image", "root", "table", "qualify").stdout


def test_stored_bundles_are_compared_and_reported(release):
    found = release.npuseal("diff", release.bundle("table-1"), release.bundle("table")).stdout
    assert "of 12 stored values differ" in found
    assert "would take it" in release.npuseal("report", release.bundle("windows"), "-o", "page.html").stdout


def test_bundles_for_real_chips_keep_their_links_findings_and_preprocessing(tmp_path):
    project = unpacked("3", tmp_path)
    for graph, target in (("pictures", "a311d"), ("wide", "t527")):
        bundle = project.bundle(graph, target)
        verified = json.loads(project.npuseal("verify", bundle, "--json").stdout)
        judged = ["within", "unjudged" if graph == "wide" else "within", "within", "exact"]
        assert [link["result"] for link in verified["links"]] == judged
        assert verified["findings"] == (["odd-samples"] if graph == "wide" else [])
        assert {each.verdict for each in read_evidence(bundle.with_name(f"{bundle.name}.evidence"))} == {"pass"}
        assert "passed on the vendor's simulator" in project.npuseal("run", bundle, "qualify").stdout
    project.npuseal("run", project.bundle("pictures", "a311d"), "stream", "--input", "picture.png")
    assert "wide" in project.npuseal("audit", "root").stdout
    assert "odd-samples" in project.scons("graph=wide", "target=t527").stdout  # by its stored source.json


def test_a_bundle_with_state_and_a_p256_approval_streams_and_is_published(tmp_path):
    project = unpacked("2", tmp_path)
    np.save(project / "x.npy", np.ones((3, 8), np.int8))
    project.npuseal("run", project.bundle("total"), "stream", "--input", "x.npy", "--output", "y.npy")
    assert np.load(project / "y.npy")[:, 0].tolist() == [97, 123, 127]  # 128 times the tanh of 1, 2 and 3
    project.npuseal("publish", project.bundle("total"), "--image", "root")
