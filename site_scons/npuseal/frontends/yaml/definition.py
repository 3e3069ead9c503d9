"""What a graph file may say."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from npuseal.graph.errors import FieldError
from npuseal.graph.model import MAX_NODES, DType, Encoding, PerChannel, Position, Quantisation, Scale
from npuseal.graph.validate import MAX_TOLERANCE
from npuseal.schema import Model, Name, Sha256

lower_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Sizes = tuple[Annotated[StrictInt, Field(ge=1)], ...]
TensorName = Annotated[str, Field(min_length=1)]


class TensorDefinition(Model):
    dtype: Annotated[DType, lower_case]
    shape: Sizes | None = None
    scale: Annotated[tuple[Scale, ...], as_list] = ()
    zero_point: StrictInt = 0
    position: Position | None = None

    def encoding(self, **more: Any) -> Encoding:  # noqa: ANN401
        fields = {"dtype": self.dtype, "scales": self.scale, "zero_point": self.zero_point, "position": self.position}
        return Encoding(**fields | more)


class InputDefinition(TensorDefinition):
    shape: Sizes


class PortDefinition(InputDefinition):
    """An input or output of a contract. Other compilers have more ways to quantise than npuseal's operations do."""

    quantisation: Annotated[Quantisation, lower_case] | None = None  # affine for integers, unless one is written

    def check_quantisation(self) -> None:
        """That `quantisation` names what the other fields say."""
        is_float = self.dtype.startswith("float")
        if is_float and self.quantisation not in {None, "none"}:
            raise FieldError("quantisation", f"expected none for {self.dtype}, found {self.quantisation}")
        if (self.quantisation == "fixed_point") != (self.position is not None):
            raise FieldError("position", "`position` and `quantisation: fixed_point` go together")
        if self.quantisation not in {None, "affine"} and (self.scale or self.zero_point):
            raise FieldError("scale", f"`quantisation: {self.quantisation}` takes no scale or zero point")
        if self.quantisation in {None, "affine"} and not (is_float or self.scale):
            raise FieldError("scale", f"this field is required for {self.dtype}")


class ConstantDefinition(TensorDefinition):
    dtype: Annotated[DType, lower_case] = "uint8"  # the file's own, unless one is written
    file: str | None = None
    values: Annotated[list[Any], as_list] | None = None
    axis: StrictInt | None = None


class NodeDefinition(Model):
    op: str
    name: TensorName | None = None
    inputs: Annotated[tuple[str | None, ...], as_list]  # null leaves an optional one out
    outputs: dict[TensorName, TensorDefinition]
    attributes: dict[str, Any] = Field(default={})


class Definition(Model):
    format: Annotated[StrictInt, Field(ge=1, le=1)] = 1
    tolerance: Annotated[StrictInt, Field(ge=0, le=MAX_TOLERANCE)] = 0
    state: dict[TensorName, TensorName] = Field(default={})
    pins: dict[Name, Annotated[Sha256, lower_case]] = Field(default={})


class ContractDefinition(Definition):
    inputs: Annotated[dict[TensorName, PortDefinition], Field(min_length=1)]
    outputs: Annotated[dict[TensorName, PortDefinition], Field(min_length=1)]


class GraphDefinition(Definition):
    inputs: Annotated[dict[TensorName, InputDefinition], Field(min_length=1)]
    constants: dict[TensorName, ConstantDefinition] = Field(default={})
    nodes: Annotated[tuple[NodeDefinition, ...], Field(max_length=MAX_NODES)]
    outputs: Annotated[tuple[TensorName, ...], as_list, Field(min_length=1)]
    per_channel: Annotated[PerChannel, lower_case] = "shader"
    source: str | None = None  # a file, with what its import saw
    warnings: Annotated[tuple[str, ...], as_list] = ()
