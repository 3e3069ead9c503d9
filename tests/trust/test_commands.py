"""Approving, revoking and changing a trust file from the command line."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from approvals import APPROVAL, approved, as_windows_saves, p256_files, trusted
from bundles import flipped, resealed
from images import call, system
from npuseal.bundle.evidence import Evidence
from npuseal.conformance.links import Qualification
from npuseal.errors import RefusedError
from npuseal.execution.evidence import write_evidence
from npuseal.schema import sha256
from npuseal.trust import keys
from npuseal.trust.approval import check_approval
from npuseal.trust.document import TRUST_FILE, parse_trust
from projects import REPOSITORY


def test_two_keys_approve_and_one_revocation_withdraws(cli, project, checked):
    assert "npuseal trust add keys/bob.v2.pub" in cli("keygen --out keys/bob.v2")
    assert "npuseal trust add keys/bob.v2.pub" in cli("approve b.tar --key keys/bob.v2.key")
    assert "trust 1 more" in cli("trust add ann.pub --threshold 2")
    assert "2 of 2" in cli("trust add keys/bob.v2.pub")
    said = cli("approve b.tar --key ann.key --release 7")
    assert ("npuseal publish b.tar" in said, "trust add" in said, "which" in said) == (True, False, False)
    once = (project / APPROVAL).read_bytes()
    assert "already approved" in cli("approve b.tar --key ann.key")
    assert (project / APPROVAL).read_bytes() == once
    with pytest.raises(RefusedError, match="found 1"):
        approved(project, checked)
    printed = json.loads(cli("approve b.tar --key keys/bob.v2.key --json"))
    assert (printed["release"], tuple(printed["signers"])) == (7, approved(project, checked).signers)
    cli("revoke b.tar --reason clips")
    assert "already revokes" in cli(f"revoke sha256:{checked.bundle.digest.upper()}")
    with pytest.raises(RefusedError, match="is revoked: clips"):
        approved(project, checked)


def test_files_saved_on_windows_work(cli, project, checked):
    cli("approve b.tar --key ann.key")
    for name in ("ann.key", "ann.pub", APPROVAL, TRUST_FILE):
        project.write(name, as_windows_saves((project / name).read_bytes()))
    assert "already trusts" in cli("trust add ann.pub")
    assert "already approved" in cli("approve b.tar --key ann.key")
    assert approved(project, checked).release == 1


def test_concurrent_changes_to_a_linked_trust_file_are_all_kept(project):
    (project / "link.json").symlink_to("shared/trust.json")
    names = [project.write(f"{number}.pub", keys.generate()[1]) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: project.npuseal("trust", "add", name, "--trust", "link.json"), names))
    assert len(parse_trust((project / "shared/trust.json").read_bytes(), "t").keys) == 6


def test_another_approval_is_moved_aside_and_never_lost(cli, project, data):
    def moves(arguments, message):
        earlier = (project / APPROVAL).read_bytes()
        printed = cli(f"approve b.tar --key ann.key {arguments}")
        assert (project / re.search(f"{message}.* is now (.*)", printed)[1]).read_bytes() == earlier

    cli("approve b.tar --key ann.key")
    moves("--release 2", "as release 1")
    project.write("b.tar", resealed(data, warnings=("another",)))
    moves("", "earlier build")
    project.edit("policy/run.toml", '"dup",', '"dup", "pipe",')
    moves("", "another policy")
    assert len(list(project.root.glob("b.tar.approval.*.json"))) == 3
    assert check_approval((project / APPROVAL).read_bytes(), "a", trusted(project)).release == 2
    project.write(APPROVAL, "{")
    assert "delete it" in cli("approve b.tar --key ann.key", 1)
    assert (project / APPROVAL).read_text() == "{"


def test_only_a_sound_and_qualified_bundle_is_approved(cli, project, data, checked):
    vectors = checked.bundle.manifest.qualification.vectors
    never = Qualification(ran_on=None, reason="no device", vectors=vectors, comparison=None)
    project.write("b.tar", resealed(data, {"vectors/observed.bin": None}, qualification=never))
    assert "never ran: no device" in cli("approve b.tar --key ann.key", 1)
    project.write("b.tar", resealed(data, origin="no-kernel-sdk"))
    assert "origin is no-kernel-sdk" in cli("approve b.tar --key ann.key", 1)
    assert not (project / APPROVAL).exists()


def test_a_bundle_that_no_longer_verifies_is_revoked(cli, project, data):
    failing, broken = resealed(data, origin="no-kernel-sdk"), flipped(data, 9000)
    cli("approve b.tar --key ann.key")
    project.write("failing.tar", failing)
    cli("revoke failing.tar")
    project.write("alone.tar", broken)
    assert "intact copies" in cli("revoke alone.tar")
    project.write("b.tar", broken)
    cli("revoke b.tar")
    assert [each.bundle for each in trusted(project).revocations] == [sha256(each) for each in (failing, broken, data)]


def test_a_mistyped_revocation_is_not_taken_for_done(cli, project):
    assert "expected a trust file" in cli("revoke b.tar --trust typo.json", 2)
    assert "all 64 digits" in cli("revoke 59da84ca", 2)
    assert "expected a bundle" in cli("revoke SConstruct", 2)
    assert trusted(project).revocations == ()


def test_keys_are_listed_and_removed_by_name_id_or_file(cli, project):
    for name in ("bob", "cy"):
        cli(f"keygen --out {name}")
        cli(f"trust add {name}.pub")
    cli("revoke b.tar --reason clips")
    listed = json.loads(cli("trust list --json"))
    assert [key["name"] for key in listed["keys"]] == ["ann", "bob", "cy"]
    assert re.search(r"1 of 3 key(.|\n)*ed25519 bob(.|\n)*revoked .* clips", cli("trust list"))
    assert "Its keys are: ann" in cli("trust remove dan", 2)
    assert "no longer trusts bob" in cli(f"trust remove {listed['keys'][1]['id'][:8].upper()}")
    cli("trust remove cy.pub")
    assert "trust 1 more key" in cli("trust remove ann")
    assert (trusted(project).keys, len(trusted(project).revocations)) == ((), 1)


@pytest.mark.parametrize("key", ["ann", "p"])
def test_the_manuals_cosign_command_verifies_an_approval(cli, project, data, key):
    p256_files(project, "p")
    write_evidence(project / "b.tar.evidence", run_of(sha256(data)))
    cli(f"approve b.tar --key {key}.key")
    (line,) = re.findall(r"(?m)^cosign (.*)", (REPOSITORY / "docs/approval.md").read_text().replace("\\\n", ""))
    command = [system("cosign"), *line.replace("dist/erf_mask-sim", "b").replace("release.", f"{key}.").split()]
    assert b"Verified OK" in call(*command, env={"HOME": str(project.root)}).stderr
    project.write("b.tar", flipped(data, 9000))
    call(*command, env={"HOME": str(project.root)}, status=1)


def run_of(digest, **fields):
    return Evidence(
        **{"bundle": digest, "time": "t", "mode": "build", "verdict": "pass", "ran_on": None, "device": ""} | fields
    )


def test_an_approval_signs_its_evidence_and_a_second_key_joins_it_after_another_run(cli, project, checked):
    first = write_evidence(project / "b.tar.evidence", run_of(checked.bundle.digest))
    write_evidence(project / "b.tar.evidence", run_of("0" * 64))
    cli("keygen --out bob")
    cli("trust add bob.pub --threshold 2")
    cli("approve b.tar --key ann.key")
    write_evidence(project / "b.tar.evidence", run_of(checked.bundle.digest, mode="soak"))
    cli("approve b.tar --key bob.key")
    assert approved(project, checked).evidence == (sha256(first.read_bytes()),)
    first.unlink()
    assert "on other evidence" in cli("approve b.tar --key bob.key")


def test_a_claim_to_have_run_on_a_device_needs_that_runs_record(cli, project, data, checked):
    claim = checked.bundle.manifest.qualification.model_copy(update={"ran_on": "device"})
    digest = sha256(project.write("b.tar", resealed(data, qualification=claim)).read_bytes())
    write_evidence(
        project / "b.tar.evidence", run_of(digest, ran_on="device", record={"qualify": {"sandbox": "bwrap"}})
    )
    assert "has no record of that run" in cli("approve b.tar --key ann.key", 1)
    assert "not checked   its claim to have run on a device" in cli("verify b.tar")
    cli("report b.tar -o page.html")
    assert "NO RECORD" in (project / "page.html").read_text()
    write_evidence(project / "b.tar.evidence", run_of(digest, ran_on="device", record={"qualify": {"url": "ssh://a"}}))
    assert "on a device" in cli("approve b.tar --key ann.key")
    assert "not checked" not in cli("verify b.tar")
