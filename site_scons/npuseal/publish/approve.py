"""Approve a bundle."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.bundle.verify import Verified
from npuseal.execution.evidence import read_evidence
from npuseal.project import Project
from npuseal.publish.keys import AskPassphrase
from npuseal.schema import sha256
from npuseal.text import MAX_TEXT_BYTES
from npuseal.trust import Approval, approval_path, keys
from npuseal.trust.approval import sign, unchecked_claim
from npuseal.trust.envelope import parse_envelope
from npuseal.trust.evidence import Evidence, evidence_folder, require_evidence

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
    signers: list[str]
    changed: bool
    superseded: Superseded | None


def approve(project: Project, bundle: Path, key: Path, ask_passphrase: AskPassphrase, release: int | None) -> Signed:
    """Check a bundle and its evidence again, and sign the approval beside it.

    Without `release`, the number is that of the approval already there, or else 1.
    """
    verified = project.verified(bundle)
    logger.info("reading the evidence in %s", evidence_folder(bundle))
    grounds = approval_grounds(project, verified, read_evidence(evidence_folder(bundle)))
    logger.info("signing %s with %s", verified.bundle.digest, key)
    signer = keys.parse_private(files.read(key, MAX_TEXT_BYTES), str(key), lambda: ask_passphrase(key))
    path, superseded = approval_path(bundle), None
    with files.locked(path.parent):
        earlier = files.read(path, MAX_TEXT_BYTES) if path.exists() else None
        claim = None if earlier is None else unchecked_claim(earlier, str(path))
        approval = Approval.of(verified, release or (claim.release if claim else 1))
        envelope = sign(approval, signer, earlier)
        signed = parse_envelope(envelope, str(path))
        before = None if earlier is None else parse_envelope(earlier, str(path))
        if earlier and claim and before and before.payload != signed.payload:
            # Named by its content, so that it never replaces a different one.
            superseded = Superseded(claim, path.with_suffix(f".{sha256(earlier)[:16]}.json"))
            files.write(superseded.path, earlier)
        if changed := before != signed:
            logger.info("writing %s", path)
            files.write(path, envelope)
    return Signed(approval, path, grounds, sorted(signed.signatures), changed, superseded)


def approval_grounds(project: Project, verified: Verified, evidence: Sequence[Evidence]) -> str:
    """`require_evidence`, with the pin from this project's own copy of the graph."""
    manifest, pin = verified.bundle.manifest, None
    if manifest.origin == "imported" and manifest.graph in project.graphs():
        from npuseal.frontends.yaml.load import load_graph

        pin = load_graph(project, manifest.graph).pins.get(manifest.target)
    return require_evidence(verified, evidence, pin)
