"""Choose what compiles an NBG, among the origins that its target accepts."""

from pathlib import Path

from npuseal.devices.device import Device
from npuseal.devices.virtual import VirtualDevice
from npuseal.errors import BlockedError
from npuseal.execution.context import ExecutionContext, simulator_refused
from npuseal.execution.settings import VIRTUAL
from npuseal.targets.target import Origin, Target

WAYS_FORWARD = {
    "device": "device=adb://SERIAL or device=ssh://HOST, to compile on the device",
    "no-kernel-sdk": "compiler=EVIDENCE.json, from a qualified SDK: see `npuseal sdk inspect`",
    "imported": "nbg=FILE, an NBG made elsewhere",
}


def choose_compiler(context: ExecutionContext, target: Target, sdk_evidence: Path | None) -> Device:
    context.require_sandbox_for(target)
    if sdk_evidence:
        from npuseal.sdk.route import qualified_compiler

        _require_origin(target, "no-kernel-sdk")
        return qualified_compiler(sdk_evidence, target, context.simulator_files, context.sandbox)
    if context.settings.device == VIRTUAL and VirtualDevice.origin not in target.origins:
        ways = [f"  {way}" for origin, way in WAYS_FORWARD.items() if origin in target.origins]
        raise simulator_refused(target, "\n".join(["bin/compile passed policy. For an NBG, give one of:", *ways]))
    device = context.device(target)
    _require_origin(target, device.origin)
    return device


def _require_origin(target: Target, origin: Origin) -> None:
    if origin not in target.origins:
        raise BlockedError(f"the target {target.name} accepts NBGs from {', '.join(target.origins)}, not from {origin}")
