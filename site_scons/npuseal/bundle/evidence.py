"""Evidence: what one run of one bundle showed, and where. It lies beside the bundle, and approval reads it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from npuseal.conformance.comparison import Comparison
from npuseal.errors import RefusedError
from npuseal.nbg.contract import require_real_chip
from npuseal.schema import Model, Sha256

if TYPE_CHECKING:
    from npuseal.bundle.seal import Bundle
    from npuseal.bundle.verify import Verified

Mode = Literal["qualify", "stream", "soak", "bench"]


class Evidence(Model):
    format: Literal[1, 2] = 2
    bundle: Sha256
    time: str
    mode: Mode | Literal["build", "evaluate"]
    # unjudged: nothing showed its values to be right; wrong: they were not; failed: it did not finish;
    # measured: an evaluation, which runs nothing
    verdict: Literal["pass", "unjudged", "wrong", "failed", "measured"]
    ran_on: Literal["simulator", "device"] | None  # None: no device was reached
    device: str
    comparison: Comparison | None = None
    measurements: dict[str, Any] = Field(default={})
    summary: dict[str, str] = Field(default={})  # the same, for people
    record: dict[str, Any] = Field(default={})  # a live device's state, before and after

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:  # noqa: ANN401
        """It recorded a pass for a run that was compared with nothing."""
        if isinstance(fields, dict) and (fields.get("format"), fields.get("verdict")) == (1, "pass"):
            is_judged = fields.get("ran_on" if fields.get("mode") == "build" else "comparison")
            return fields if is_judged else fields | {"verdict": "unjudged"}
        return fields

    @property
    def shows_qualified_on_device(self) -> bool:
        """A build says so only with the record that the device's own run left.

        A qualification is unjudged if its outputs are constant, which is a finding that an approver must accept.
        """
        if self.verdict not in {"pass", "unjudged"} or self.ran_on != "device":
            return False
        return (
            is_live(self.record.get("qualify"))
            if self.mode == "build"
            else self.mode == "qualify" and bool(self.comparison)
        )


def is_live(record: object) -> bool:
    """Whether this is the record of a run on a live device, and not in a sandbox."""
    return isinstance(record, dict) and bool(record.get("url"))


def is_claim_unbacked(bundle: "Bundle", evidence: Sequence[Evidence]) -> bool:
    """Whether the bundle says that it ran on a device, and no evidence records that."""
    is_shown = any(each.bundle == bundle.digest and each.shows_qualified_on_device for each in evidence)
    return bundle.manifest.qualification.ran_on == "device" and not is_shown


def evidence_folder(bundle: Path) -> Path:
    return Path(f"{bundle}.evidence")


def require_evidence(verified: "Verified", evidence: Sequence[Evidence] = (), pin: str | None = None) -> str:
    """What a bundle must have shown, beyond its static checks, to be approved. Returns the grounds.

    `pin` is the NBG that the approver's own copy of the graph pins: a pin inside the bundle grants nothing.
    """
    bundle, target, manifest = verified.bundle, verified.target, verified.bundle.manifest
    require_real_chip(verified.nbg, bundle.source, target)
    own = [each for each in evidence if each.bundle == bundle.digest]
    if wrong := next((each for each in own if each.verdict == "wrong"), None):
        raise RefusedError(
            f"{bundle.source}: it gave wrong values in {wrong.mode} on {wrong.device}, at {wrong.time}",
            "A later pass does not undo that. If the device was at fault, move that file out of the evidence folder.",
        )
    if target.needs_sdk and manifest.needs_tim_vx:
        found = f"expected a bundle with its own TIM-VX, as {target.name} has none"
        raise RefusedError(f"{bundle.source}: {found}", "Build it with sdk=DIR or runtime=openvx.")
    for each in own:
        if each.shows_qualified_on_device and each.comparison:
            return f"on {each.device}, at {each.time}: {each.comparison.describe()}"
    run = f"Run `npuseal run {bundle.source} qualify --device URL` on the hardware."
    hint = (
        run if manifest.qualification.vectors else f"Add vectors to graphs/{manifest.graph}/vectors, and build again."
    )
    if is_claim_unbacked(bundle, own):
        found = f"it says that it ran on a device, and {evidence_folder(Path(bundle.source))} has no record of that run"
        raise RefusedError(f"{bundle.source}: {found}", f"Copy that folder from where it was built. Or: {hint}")
    if not target.needs_device_evidence:
        if manifest.qualification.ran_on is None:
            found = f"expected a qualified bundle, found one that never ran: {manifest.qualification.reason}"
            raise RefusedError(f"{bundle.source}: {found}", hint)
        return manifest.qualification.describe()
    return _grounds_without_a_run(verified, pin, hint)


def _grounds_without_a_run(verified: "Verified", pin: str | None, hint: str) -> str:
    bundle, target, manifest = verified.bundle, verified.target, verified.bundle.manifest
    operations = {node.op for node in bundle.graph.nodes} or {"whatever is in its NBG"}
    if unproven := sorted(operations.difference(target.proven_operations)):
        reason = f"{', '.join(unproven)} is not proven on {target.name}"
    elif manifest.origin == "imported" and pin == manifest.nbg.sha256:
        return f"not run; its NBG is the one that the graph pins for {target.name}"
    elif manifest.origin == "imported":
        reason = "the graph does not pin its NBG, and a patched product passes the CRC"
    else:
        reason = f"the target {target.name} asks for it"
    raise RefusedError(f"{bundle.source}: expected evidence from a device, found none: {reason}", hint)
