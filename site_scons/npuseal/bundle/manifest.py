"""manifest.json: what a bundle holds and how it came to be. It has no time, path, user or timing."""

from collections.abc import Mapping
from typing import Literal, TypeVar

from pydantic import Field, model_validator

from npuseal.backend.table import TableFacts
from npuseal.bundle.members import Role, role_of
from npuseal.findings import FINDINGS
from npuseal.graph.comparison import Comparison
from npuseal.nbg import Nbg
from npuseal.schema import Model, Name, Sha256
from npuseal.targets.runtimes import RUNTIMES, RuntimeName
from npuseal.targets.target import Origin
from npuseal.text import count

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


class Qualification(Model):
    ran_on: Literal["simulator", "device"] | None  # None: it could not be run, for `reason`
    nbg: Literal["shipped", "original", "twin"] = "shipped"  # the one that ran
    reason: str = ""
    vectors: tuple[str, ...]
    comparison: Comparison | None = None
    unmodelled: tuple[str, ...] | None = None  # nodes with no rule. None: it was held to the ideal result instead
    inner: tuple[str, ...] = ()  # tensors that were compared too, in a second NBG that shows them
    state_frames: int = 0  # the length of the stream in which the runner was seen to carry the graph's state

    def describe_reference(self) -> str:
        """What the results were compared with, where that is the chip's reference."""
        inner = f"; {count(len(self.inner), 'inner tensor')} compared too" if self.inner else ""
        if not self.unmodelled:
            return f"the chip's own arithmetic, at every node{inner}"
        names = ", ".join(map(repr, self.unmodelled[:3])) + ", …" * (len(self.unmodelled) > 3)
        return f"the ideal result, within a bound, for {count(len(self.unmodelled), 'node')} ({names}){inner}"

    @property
    def warning(self) -> str:
        """For the end of a headline, where it cannot be missed."""
        return "" if self.ran_on else ", but it is NOT QUALIFIED"

    def describe(self) -> str:
        if self.comparison is None:
            return f"NOT QUALIFIED: {self.reason}"
        place = "on the simulator, not on hardware" if self.ran_on == "simulator" else "on a device"
        return f"{place}: {len(self.vectors)} vector{'s' * (len(self.vectors) > 1)}, {self.comparison.describe()}"


class Claims(Model):
    graph: Name
    target: Name
    origin: Origin
    linked_against: Literal["interface", "sdk"]
    runtime: RuntimeName = "timvx"  # it picks the policies, and each of those refuses the other runtime's binaries
    qualification: Qualification
    nbg: NbgFacts
    repack: Repack | None = None
    tables: TableFacts | None = None  # format 1 has none
    accepted: tuple[str, ...] = ()  # the ids of findings
    warnings: tuple[str, ...] = ()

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

    def facts(self) -> dict[str, str]:
        """For people."""
        origins = {
            "simulator": "by the vendor's simulator, twice, with identical results",
            "device": "on a device, twice, with identical results",
            "no-kernel-sdk": "by a qualified host SDK, twice, with identical results",
            "imported": "elsewhere, and imported; npuseal did not see it happen",
        }
        interface = f"against an interface library with {RUNTIMES[self.runtime].title}'s symbols"
        links = {"interface": interface, "sdk": "against the sealed SDK"}
        is_modelled = self.qualification.ran_on and self.qualification.unmodelled is not None
        carried, nbg = self.qualification.state_frames, self.nbg
        container = f"from the vendor's {self.repack.original_version:#010x}" if self.repack else ""
        return {
            "NBG": f"version {nbg.version:#010x}, product {nbg.product:#x}, sha256 {nbg.sha256[:16]}",
            "compiled": origins[self.origin],
            **({"repacked": f"{container}; once relocated, both give the NPU the same bytes"} if container else {}),
            "linked": links[self.linked_against] if self.runtime == "timvx" else f"{interface}; it runs without TIM-VX",
            "run": self.qualification.describe(),
            **({"which": STAND_INS[self.qualification.nbg]} if self.qualification.nbg in STAND_INS else {}),
            **({"against": self.qualification.describe_reference()} if is_modelled else {}),
            **({"state": f"carried rightly through a stream of {carried} frames"} if carried else {}),
            **(
                {"accepted": "\n".join(f"{id_}: {FINDINGS.get(id_)}" for id_ in self.accepted)} if self.accepted else {}
            ),
            **({"warning": "\n".join(self.warnings)} if self.warnings else {}),
        }
