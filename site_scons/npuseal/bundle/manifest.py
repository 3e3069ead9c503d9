"""manifest.json: what a bundle holds and how it came to be. It has no time, path, user or timing."""

from collections.abc import Mapping
from typing import Literal, TypeVar

from pydantic import Field, model_validator

from npuseal.backend.table import TableFacts
from npuseal.bundle.members import Role, role_of
from npuseal.conformance.links import Qualification
from npuseal.findings import FINDINGS
from npuseal.nbg import Nbg
from npuseal.schema import Model, Name, Sha256
from npuseal.targets.runtimes import RUNTIMES, RuntimeName
from npuseal.targets.target import Origin

T = TypeVar("T")

FORMAT = 3

STAND_INS = {
    "original": "the vendor's NBG for the real chip, before it was repacked",
    "twin": "a twin with the same layers and engines, as the simulator cannot run this chip's own NBG",
}


class NbgFacts(Model):
    sha256: Sha256
    version: int
    product: int
    signature: Sha256

    @classmethod
    def of(cls, nbg: Nbg, digest: str) -> "NbgFacts":
        return cls(sha256=digest, version=nbg.version, product=nbg.product, signature=nbg.signature)


class Repack(Model):
    """How the shipped NBG stands to the vendor's, which is sealed as original.nb."""

    original_version: int
    program: Sha256  # of what both give the NPU. An image holds no original, so an audit goes by this


class Claims(Model):
    graph: Name
    target: Name
    origin: Origin
    linked_against: Literal["interface", "sdk"]  # a library with TIM-VX's symbols, or the real one, sealed under lib/
    runtime: RuntimeName = "timvx"  # it picks the policies, and each of those refuses another runtime's binaries
    qualification: Qualification
    nbg: NbgFacts
    repack: Repack | None = None
    tables: TableFacts | None = None  # format 1 has none
    accepted: tuple[str, ...] = ()  # the ids of findings
    warnings: tuple[str, ...] = ()  # what a user should know, though every check passed

    @property
    def needs_tim_vx(self) -> bool:
        """Whether the device must have one of its own to run this."""
        return self.runtime == "timvx" and self.linked_against != "sdk"


class Manifest(Claims):
    format: Literal[1, 2, 3] = 3
    files: dict[str, Sha256]
    roles: dict[str, Role] = Field(default={})  # format 1 has none

    @model_validator(mode="after")
    def _fits_its_format(self) -> "Manifest":
        is_first = self.format == 1
        if set(self.roles) != (set() if is_first else set(self.files)) or (self.tables is None) != is_first:
            raise ValueError("expected `tables` and a role for each file from format 2 on, and neither before")
        if is_first and self.runtime != "timvx":
            raise ValueError("expected no `runtime` before format 2")
        return self

    def role(self, name: str) -> Role:
        return self.roles.get(name) or role_of(name, self.graph)

    def for_running(self, files: Mapping[str, T]) -> dict[str, T]:
        """Under runtime=openvx a sealed SDK is for bin/compile alone, and goes to no device with the runner."""
        return {n: each for n, each in files.items() if self.runtime == "timvx" or self.role(n) != "sdk-library"}

    def facts(self, links: Mapping[str, str] | None = None) -> dict[str, str]:
        """For people, with any verdicts on its `links`."""
        origins = {
            "simulator": "by the vendor's simulator, twice, with identical results",
            "device": "on a device, twice, with identical results",
            "no-kernel-sdk": "by a qualified host SDK, twice, with identical results",
            "imported": "elsewhere, and imported; npuseal did not see it happen",
        }
        interface = f"against an interface library with {RUNTIMES[self.runtime].title}'s symbols"
        linked = {"interface": interface, "sdk": "against the sealed SDK"}
        accepted = [f"{id_}: {FINDINGS[id_].meaning}" if id_ in FINDINGS else id_ for id_ in self.accepted]
        carried, nbg = self.qualification.state_frames, self.nbg
        container = f"from the vendor's {self.repack.original_version:#010x}" if self.repack else ""
        return {
            "NBG": f"version {nbg.version:#010x}, product {nbg.product:#x}, sha256 {nbg.sha256[:16]}",
            "compiled": origins[self.origin],
            **({"repacked": f"{container}; once relocated, both give the NPU the same bytes"} if container else {}),
            "linked": linked[self.linked_against]
            if self.runtime == "timvx"
            else f"{interface}; it runs without TIM-VX",
            "run": self.qualification.describe(),
            **({"which": STAND_INS[self.qualification.nbg]} if self.qualification.nbg in STAND_INS else {}),
            **({"state": f"carried rightly through a stream of {carried} frames"} if carried else {}),
            **(links or {}),
            **({"accepted": "\n".join(accepted)} if accepted else {}),
            **({"warning": "\n".join(self.warnings)} if self.warnings else {}),
        }
