"""What an NBG says about itself. None of these values keeps the file's bytes alive."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from npuseal.nbg.layout import Type
from npuseal.schema import canonical, sha256

DTYPES = {0: "float32", 1: "float16", 2: "uint8", 3: "int8", 5: "int16", 7: "bfloat16", 8: "int32"}


@dataclass(frozen=True)
class Quantisation:
    """Fields that `kind` does not select are None: in the file they hold leftovers."""

    kind: Literal["none", "dynamic_fixed_point", "affine"]
    scale: float | None = None
    zero_point: int | None = None
    fixed_point_pos: int | None = None

    def describe(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # fastest-varying first: a NumPy shape reversed
    data_format: int
    object_type: int
    quantisation: Quantisation

    @property
    def dtype(self) -> str:
        return DTYPES.get(self.data_format, f"format {self.data_format}")

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dims": list(self.dims),
            "dtype": self.dtype,
            "object_type": self.object_type,
            "quantisation": self.quantisation.describe(),
        }


@dataclass(frozen=True)
class Section:
    type: int
    offset: int
    size: int
    record_size: int

    @property
    def records(self) -> int:
        return self.size // self.record_size


@dataclass(frozen=True)
class Region:
    owner: str  # "header", "directory", "section N", "padding" or "trailer"
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class Nbg:
    version: int
    product: int
    network_name: str
    stored_crc: int
    crc_valid: bool | None  # None: this version has no CRC
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layers: tuple[str, ...]
    layer_ids: tuple[int, ...]
    is_simulation_mode: bool  # compiled for the simulator's cut-down chip, and for no real one
    pool_bytes: int  # the memory that it asks for, for the tensors between its layers
    sections: tuple[Section, ...]  # in file order
    regions: tuple[Region, ...]  # in file order, every byte in exactly one

    @property
    def signature(self) -> str:
        """The structural signature. Bundles store it for ever, so what is hashed must never change.

        That is why formats enter as codes, whose names we may yet learn, and why this does not
        build on `describe`, which may grow.
        """

        def contract(tensor: Tensor) -> list[object]:
            q = tensor.quantisation
            quantisation = [q.kind, q.scale, q.zero_point, q.fixed_point_pos]
            return [tensor.dims, tensor.data_format, tensor.object_type, quantisation]

        structure = {
            "version": self.version,
            "product": self.product,
            "sections": [[s.type, s.offset, s.size] for s in self.sections],
            "inputs": [contract(tensor) for tensor in self.inputs],
            "outputs": [contract(tensor) for tensor in self.outputs],
        }
        return sha256(canonical(structure))

    def describe(self) -> dict[str, Any]:
        return {
            "version": f"{self.version:#010x}",
            "product": f"{self.product:#010x}",
            "network_name": self.network_name,
            "stored_crc": f"{self.stored_crc:#010x}",
            "crc_valid": self.crc_valid,
            "inputs": [tensor.describe() for tensor in self.inputs],
            "outputs": [tensor.describe() for tensor in self.outputs],
            **({"simulation_mode": True} if self.is_simulation_mode else {}),
            "dynaio_entries": sum(s.records for s in self.sections if s.type == Type.DYNAIO_TABLE),
            "trailer_bytes": sum(r.size for r in self.regions if r.owner == "trailer"),
            "sections": [[s.type, s.offset, s.size] for s in self.sections],
        }
