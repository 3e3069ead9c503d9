"""Outside input is parsed once, into frozen models that refuse what they do not know."""

import hashlib
from typing import Annotated, Any, TypeVar

import rfc8785
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError
from pydantic_core import ErrorDetails

from npuseal.errors import InputError
from npuseal.text import NAME, load_json

Bytes = bytes | memoryview
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, StringConstraints(pattern=NAME)]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


M = TypeVar("M", bound=BaseModel)


def sha256(data: Bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: Any, *, exclude_unset: bool = False) -> bytes:  # noqa: ANN401
    """RFC 8785 JSON of a model or of plain data."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", by_alias=True, exclude_unset=exclude_unset)
    return rfc8785.dumps(value)


def field_path(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def explain(error: ErrorDetails) -> str:
    """One of pydantic's findings in our words: what was expected and what was found."""
    if error["type"] == "missing":
        return "this field is required"
    if error["type"] == "extra_forbidden":
        return "unknown field"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    expected = "expected a mapping" if error["type"] == "model_type" else error["msg"]
    return f"{expected.replace('Input should be', 'expected')}, found {error['input']!r:.80}"


def findings(failure: ValidationError) -> list[ErrorDetails]:
    """The first ten. Pydantic also calls a list too short when it has refused the items."""
    errors = failure.errors()[:10]
    parents = {error["loc"][:end] for error in errors for end in range(len(error["loc"]))}
    return [error for error in errors if error["type"] != "too_short" or error["loc"] not in parents]


def validate(model: type[M], value: object, source: str) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as failure:
        problems = [(field_path(error["loc"]), explain(error)) for error in findings(failure)]
        raise InputError("\n".join(": ".join(filter(None, (source, *p))) for p in problems)) from None


def parse_json(model: type[M], data: Bytes, source: str) -> M:
    return validate(model, load_json(data, source), source)
