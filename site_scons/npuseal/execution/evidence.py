"""A folder of evidence: one file for each run, never replaced."""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npuseal import files
from npuseal.bundle.evidence import Evidence, evidence_folder
from npuseal.errors import InputError
from npuseal.schema import parse_json, sha256
from npuseal.text import MAX_TEXT_BYTES

if TYPE_CHECKING:
    from npuseal.bundle.seal import Bundle

logger = logging.getLogger(__name__)


def read_evidence(folder: Path) -> list[Evidence]:
    return list(evidence_by_hash(folder).values())


def evidence_by_hash(folder: Path) -> dict[str, Evidence]:
    """Oldest first. A file that cannot be read is an error: it could be the one that records a failure."""
    paths = sorted(path for path in folder.glob("*.json") if not path.name.startswith("."))
    contents = {str(path): files.read(path, MAX_TEXT_BYTES) for path in paths}
    return {sha256(data): parse_json(Evidence, data, source) for source, data in contents.items()}


def write_evidence(folder: Path, evidence: Evidence) -> Path:
    path = folder / f"{evidence.time.replace(':', '')}-{evidence.mode}-{os.urandom(4).hex()}.json"
    logger.info("writing the evidence to %s", path)
    content = evidence.model_dump_json(indent=2).encode() + b"\n"
    if len(content) > MAX_TEXT_BYTES:  # it could not be read, and would stop `approve`
        raise InputError(f"{path}: {len(content):,} bytes is over the limit of {MAX_TEXT_BYTES:,} for evidence")
    files.write(path, content, 0o444)
    return path


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def record_build(path: Path, bundle: "Bundle", runs: dict[str, dict[str, Any]]) -> None:
    """Which sandbox or live device ran the vendor's code. In the bundle, that would change its digest."""
    places = {run: str(record.get("sandbox") or record.get("url")) for run, record in runs.items()}
    evidence = Evidence(
        bundle=bundle.digest,
        time=now(),
        mode="build",
        verdict="pass" if bundle.links[-1].result.result in {"exact", "within"} else "unjudged",
        ran_on=bundle.manifest.qualification.ran_on,
        device=", ".join(sorted(set(places.values()))) or "nothing",
        summary=places,
        record=runs,
    )
    write_evidence(evidence_folder(path), evidence)
