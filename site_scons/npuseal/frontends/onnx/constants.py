"""A model's quantised constants, in the forms that the vendor takes."""

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Tensor

WEIGHTED = {"Conv", "ConvTranspose", "Gemm"}  # their third input is a bias


def weights(name: str, codes: Array, scales: Array, zeros: Array, axis: int) -> tuple[Tensor, list[str]]:
    """Returns the constant, and a note on each change. Per-channel weights must be int8, with zero points of 0."""
    notes = []
    axis %= codes.ndim
    if scales.size not in {1, codes.shape[axis]} or zeros.size not in {1, scales.size}:
        raise FieldError("", f"expected one scale and zero point, or one for each of {codes.shape[axis]} channels")
    along = [-1 if each == axis else 1 for each in range(codes.ndim)]
    if (is_dead := scales == 0).any():
        notes.append("channels whose scale is 0 are given weights of 0")
        codes = np.where(is_dead.reshape(along), zeros.reshape(along), codes).astype(codes.dtype)
        scales = np.where(is_dead, scales.max() or 1, scales)
    if scales.size > 1 and (codes.dtype == np.uint8 or zeros.any()):
        centred = codes.astype(np.int64) - zeros.reshape(along)
        rows = np.moveaxis(centred, axis, 0).reshape(scales.size, -1)
        growth = np.maximum(np.maximum(rows.max(1) / 127, rows.min(1) / -128), 1)
        how = "rounded again" if (growth > 1).any() else "with the same real values"
        notes.append(f"per-channel weights with zero points are stored as int8 without any, {how}")
        codes = np.rint(centred / growth.reshape(along)).astype(np.int8)
        scales, zeros = scales * growth, np.zeros(1, int)
    encoding = {"scales": scales.tolist(), "zero_point": int(zeros[0]), "axis": axis if scales.size > 1 else None}
    return Tensor(name=name, shape=codes.shape, dtype=codes.dtype.name, **encoding).holding(codes), notes


def stored_bias(name: str, codes: Array, scales: Array, zeros: list[Array]) -> Tensor:
    """Just as the model has it, which may be no valid tensor."""
    encoding = {"scales": tuple(scales.tolist()), "axis": 0 if scales.size > 1 else None, "dtype": codes.dtype.name}
    return Tensor(name=name, shape=(), dtype="int32").holding(codes, zero_point=int(np.any(zeros)), **encoding)


def is_bias_of(stored: Tensor, x: Tensor, filters: Tensor) -> bool:
    scales = _product(x, filters)
    is_alike = (stored.dtype, stored.zero_point, len(stored.scales)) == ("int32", 0, len(scales))
    return is_alike and np.allclose(stored.scales, scales, 1e-6, 0)


def bias(name: str, reals: Array, x: Tensor, filters: Tensor) -> Tensor:
    scales = _product(x, filters)
    if len(scales) not in {1, len(reals)}:
        raise FieldError("", f"expected a bias for each of {len(scales)} channels, found {len(reals)}")
    if not (largest := np.abs(reals / scales).max()) < 2**31:
        raise FieldError("", f"in the scale of the sums it reaches {largest:.3g}, more than int32 holds")
    tensor = Tensor(
        name=name, shape=reals.shape, dtype="int32", scales=scales.tolist(), axis=None if filters.axis is None else 0
    )
    return tensor.holding(tensor.quantise(reals))


def _product(x: Tensor, filters: Tensor) -> Array:
    return np.asarray(np.float32(x.scales[0]) * np.array(filters.scales, np.float32))
