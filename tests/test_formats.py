"""What a release stored must open whole in every later one. Never change a sample; add a folder for a new format."""

import hashlib
import json
import lzma
import shutil
from pathlib import Path

import pytest

from npuseal.build.evidence import read_evidence
from npuseal.sdk.contract import parse_contract
from npuseal.sdk.evidence import parse_evidence
from projects import Folder

RELEASES = sorted((Path(__file__).parent / "formats").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    """The sample as a project, with its bundle and pack uncompressed."""
    folder = Folder.create(shutil.copytree(request.param, tmp_path / "stored"))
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
    assert parse_contract(contract, "contract").format == 1
    assert parse_evidence(evidence, "evidence").verdict == "statically qualified"
