"""Who is trusted, and what they approved. Bytes in, values out: nothing here touches a file."""

from npuseal.bundle.evidence import require_evidence
from npuseal.trust.approval import Approval, approval_path, check_approval, require_approved
from npuseal.trust.document import TRUST_FILE, Trust, parse_trust

__all__ = [
    "TRUST_FILE",
    "Approval",
    "Trust",
    "approval_path",
    "check_approval",
    "parse_trust",
    "require_approved",
    "require_evidence",
]
