"""A target: which chip, what its system offers a program, and which compilers it trusts."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, model_validator

from npuseal.errors import InputError
from npuseal.schema import Bytes, Model, Name, validate
from npuseal.targets.profile import Profile
from npuseal.targets.releases import CURRENT, RELEASES, WAY_FORWARD
from npuseal.targets.runtimes import DRIVERS, Runtime, RuntimeName
from npuseal.text import load_toml

OpenVxName = Literal["libOpenVX.so.1", "libOpenVX.so"]
Origin = Literal["simulator", "device", "no-kernel-sdk", "imported"]
Word = Annotated[int, Field(ge=0, le=0xFFFFFFFF, strict=True)]
Version = Annotated[str, StringConstraints(pattern=r"^\d+(\.\d+)*$")]

WAVE_PRODUCT = 0x1000000E


class Chip(Model):
    name: Annotated[str, StringConstraints(pattern=r"^\w+$")]
    model: Word
    revision: Word
    product_id: Word
    eco_id: Word
    customer_id: Word  # what an NBG's header calls the product


class Sram(Model):
    """The on-chip memory that the board's kernel offers."""

    vip_bytes: Word
    axi_bytes: Word = 0


class ChipArithmetic(Model):
    """Where this chip's integer arithmetic differs from another's, as measured on the simulator."""

    multiplier_bits: Annotated[int, Field(ge=1, le=23, strict=True)]  # of the mantissa that the NN engine keeps
    takes_per_channel: bool = False  # whether that engine takes a scale for each channel of a layer's weights


class Abi(Model):
    machine: Literal["AArch64"] = "AArch64"
    symbol_versions: dict[str, Version] = Field(
        default={"GLIBC": "2.17", "GLIBCXX": "3.4.21", "CXXABI": "1.3.9", "GCC": "4.7.0"}
    )
    openvx: OpenVxName = "libOpenVX.so.1"  # what runtime=openvx asks the loader for
    viplite: Literal["libNBGlinker.so", "libVIPlite.so"] = "libNBGlinker.so"  # of VIPLite 2.0, or of 1.13
    branch_protection: tuple[Literal["bti", "pac"], ...] = ()
    tim_vx: Version | None = None  # the release on the device
    # Where TIM-VX's virtual methods lie, for a release that npuseal does not know. Policy names calls by these.
    vtables: dict[str, Word] = Field(default_factory=lambda fields: RELEASES.get(fields.get("tim_vx"), CURRENT).vtables)

    def library_of(self, runtime: Runtime) -> str:
        """The name that a program asks the loader for."""
        return str(getattr(self, runtime.source)) if runtime in DRIVERS else runtime.libraries[0]

    @property
    def names_tim_vx(self) -> bool:
        """If not, an SDK's own layout is used."""
        return self.tim_vx is not None or "vtables" in self.model_fields_set

    @model_validator(mode="after")
    def _names_a_known_release(self) -> "Abi":
        if self.tim_vx is None:
            return self
        if self.tim_vx not in RELEASES:
            is_older = [int(part) for part in self.tim_vx.split(".")] < [1, 1, 57]
            hint = f"Remove it. {WAY_FORWARD}" if is_older else "Name the one that it is made from, or use sdk=DIR."
            raise ValueError(f"tim_vx: expected one of {', '.join(RELEASES)}, found {self.tim_vx}. {hint}")
        if self.vtables != RELEASES[self.tim_vx].vtables:
            raise ValueError(f"vtables: these are not those of TIM-VX {self.tim_vx}; give tim_vx alone")
        return self


class HostCompiler(Model):
    """The oldest releases that may compile for this chip without a device."""

    sdk: Version = "6.4.22"
    ovxlib: Version = "1.2.26"
    viplite: Version = "2.0.0"


class Firmware(Model):
    """The driver that the board usually comes with. A device's or an image's own is read from its bytes instead."""

    driver: str
    newest_nbg_version: Word
    is_inferred: bool = False  # from the files that come with it, not read from the driver itself

    def describe(self) -> str:
        loads = "probably loads" if self.is_inferred else "loads"
        return f"{self.driver}, which {loads} no NBG version after {self.newest_nbg_version:#010x}"


class Target(Model):
    format: Literal[1] = 1
    name: Name
    description: str = ""
    notes: str = ""
    chip: Chip
    sram: Sram | None = None  # without it, the simulator assumes its own sizes
    clock_mhz: Annotated[int, Field(ge=1, strict=True)] | None = None  # without it, the vendor's assumption stands
    # In simulation mode the compiler leaves out what the simulator cannot compute, and makes an NBG for no real chip.
    mode: Literal["export", "simulation"] = "export"
    simulator_runs_export: bool = False  # if not, a twin is compiled in simulation mode, and runs in the NBG's place
    runtime: RuntimeName = "timvx"  # unless the build says otherwise, or brings a TIM-VX
    nbg_versions: Annotated[tuple[Word, ...], Field(min_length=1)]
    device_sets_nbg_version: bool = False  # what the board itself compiled may have any version
    firmware: Firmware | None = None
    origins: Annotated[tuple[Origin, ...], Field(min_length=1)]
    arithmetic: ChipArithmetic | None = None  # without it, no node is modelled exactly
    faults: tuple[Literal["adds_loosely", "skips_columns"], ...] = ()  # those of the vendor's that only some chips have
    abi: Abi = Abi()
    needs_sdk: bool = False  # its firmware has no TIM-VX, so a bundle must bring one
    needs_device_evidence: bool = False
    proven_operations: tuple[str, ...] = ()  # with these alone, a pinned NBG needs no device evidence
    host_compiler: HostCompiler = HostCompiler()
    device: Profile = Profile()

    @property
    def takes_per_channel(self) -> bool:
        """Whether its NN engine runs a layer that has a scale for each channel."""
        return bool(self.arithmetic and self.arithmetic.takes_per_channel)

    @property
    def needs_twin(self) -> bool:
        return self.mode == "export" and not self.simulator_runs_export

    def with_vtables(self, vtables: dict[str, int]) -> "Target":
        return self.model_copy(update={"abi": self.abi.model_copy(update={"vtables": vtables})})

    @model_validator(mode="after")
    def _never_simulates_the_wave(self) -> "Target":
        """The simulator knows this chip's name, but the Wave's runtime rejects its NBGs."""
        is_wave = self.chip.customer_id == WAVE_PRODUCT or f"{WAVE_PRODUCT:X}" in self.chip.name.upper()
        if is_wave and "simulator" in self.origins:
            raise ValueError("origins: the Wave's chip never accepts the simulator")
        return self


def parse_target(name: str, data: Bytes, source: str, base: Target | None = None) -> Target:
    """`base` is the target that this file's `extends` names."""
    fields = load_toml(data, source)
    if fields.setdefault("name", name) != name:
        raise InputError(f"{source}: name: expected the file's own, {name!r}, found {fields['name']!r}")
    if base:
        del fields["extends"]
        fields = _merge(base.model_dump(mode="json", exclude_unset=True), fields)
    return validate(Target, fields, source)


def _merge(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are joined key by key. Any other value, a list too, replaces the inherited one."""
    merged = dict(inherited)
    for key, value in own.items():
        is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if is_table else value
    return merged
