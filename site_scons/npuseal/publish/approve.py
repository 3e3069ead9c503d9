"""Approve a bundle."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from npuseal import files
from npuseal.bundle.evidence import Evidence, evidence_folder, require_evidence
from npuseal.bundle.manifest import STAND_INS
from npuseal.bundle.verify import Verified
from npuseal.conformance.results import require_accepted
from npuseal.errors import InputError, RefusedError
from npuseal.execution.evidence import evidence_by_hash
from npuseal.project import Project
from npuseal.publish.signers import AskSecret, signing_with
from npuseal.publish.trust_file import read_trust
from npuseal.schema import sha256
from npuseal.text import MAX_TEXT_BYTES
from npuseal.trust.approval import Approval, approval_path, sign, unchecked_claim
from npuseal.trust.envelope import parse_envelope

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Superseded:
    """An approval of something else, which was beside the bundle, and where it is now."""

    approval: Approval
    path: Path


@dataclass(frozen=True)
class Signed:
    approval: Approval
    path: Path
    grounds: str
    stand_in: str  # what ran in place of the shipped NBG, if the grounds are such a run
    signers: list[str]
    is_key_trusted: bool  # by the project's own trust file
    changed: bool
    superseded: Superseded | None


def approve(
    project: Project,
    bundle: Path,
    key: str | Path,
    ask_secret: AskSecret,
    release: int | None,
    accept: Collection[str] = (),
) -> Signed:
    """Check a bundle and its evidence again, and sign the approval beside it.

    `key` is a file, or an address such as env:NAME or hsm:2. Without `release`, the number is that of the approval
    already there, or else 1.
    """
    verified = project.verified(bundle)
    accepted = require_accepted(f"{bundle} has findings", verified.bundle.results, accept, "--accept {0}")
    logger.info("reading the evidence in %s", evidence_folder(bundle))
    found = evidence_by_hash(evidence_folder(bundle))
    evidence = {digest: each for digest, each in found.items() if each.bundle == verified.bundle.digest}
    grounds = approval_grounds(project, verified, list(evidence.values()))
    logger.info("signing %s with %s", verified.bundle.digest, key)
    path, superseded = approval_path(bundle), None
    with files.locked(path.parent):
        earlier = files.read(path, MAX_TEXT_BYTES) if path.exists() else None
        claim = None if earlier is None else unchecked_claim(earlier, str(path))
        approval = Approval.of(verified, release or (claim.release if claim else 1), tuple(sorted(evidence)))
        approval = replace(approval, accepted=accepted)
        # Later runs add evidence. If what the first key signed is still enough, this key joins it.
        if claim and claim == replace(approval, evidence=claim.evidence) and evidence.keys() >= {*claim.evidence}:
            with contextlib.suppress(RefusedError):
                grounds, approval = approval_grounds(project, verified, [evidence[e] for e in claim.evidence]), claim
        with signing_with(str(key), ask_secret) as signer:
            envelope, key_id = sign(approval, signer, earlier), signer.public_key.keyid
        signed = parse_envelope(envelope, str(path))
        before = None if earlier is None else parse_envelope(earlier, str(path))
        if earlier and claim and before and before.payload != signed.payload:
            # Named by its content, so that it never replaces a different one.
            superseded = Superseded(claim, path.with_suffix(f".{sha256(earlier)[:16]}.json"))
            files.write(superseded.path, earlier)
        if changed := before != signed:
            logger.info("writing %s", path)
            files.write(path, envelope)
    sealed = verified.bundle.manifest.qualification
    stand_in = STAND_INS.get(sealed.nbg, "") if grounds == sealed.describe() else ""
    signers = sorted(signed.signatures)
    return Signed(approval, path, grounds, stand_in, signers, _is_trusted(project, key_id), changed, superseded)


def _is_trusted(project: Project, key_id: str) -> bool:
    try:
        return key_id in read_trust(project).by_id
    except InputError:  # an approver needs no trust file
        return False


def approval_grounds(project: Project, verified: Verified, evidence: Sequence[Evidence]) -> str:
    """`require_evidence`, with the pin from this project's own copy of the graph."""
    manifest, pin = verified.bundle.manifest, None
    if manifest.origin == "imported" and manifest.graph in project.graphs():
        from npuseal.frontends.yaml.load import load_graph

        pin = load_graph(project, manifest.graph).pins.get(manifest.target)
    return require_evidence(verified, evidence, pin)
