"""Rendered YAML as plain data that remembers where each field was written."""

import warnings
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import YAMLError

from npuseal.errors import InputError
from npuseal.frontends.yaml.render import Rendered
from npuseal.graph.errors import Location
from npuseal.schema import M, explain, field_path, findings

MAX_DEPTH = 32
MAX_VALUES = 300_000  # counts what aliases repeat


class Document:
    def __init__(self, rendered: Rendered) -> None:
        self._rendered = rendered
        self._lines: dict[Location, int] = {(): 0}
        self._values = 0
        if max(rendered.text.count(","), rendered.text.count("- ")) > MAX_VALUES:  # parsing them would take minutes
            raise self.error((), f"over the limit of {MAX_VALUES:,} values", "Keep large constants in .npy files.")
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        try:
            with warnings.catch_warnings(action="ignore"):
                root = self._yaml.compose(rendered.text)
            self.data = None if root is None else self._plain(root, ())
        except (YAMLError, RecursionError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            hint = "YAML is indented with spaces, not tabs." if "\\t" in problem else ""
            raise InputError(f"{rendered.origin(mark.line if mark else 0)}: not valid YAML: {problem}", hint) from None

    def error(self, location: Location, message: str, hint: str = "") -> InputError:
        known = next(location[:end] for end in range(len(location), -1, -1) if location[:end] in self._lines)
        parts = (self._rendered.origin(self._lines[known]), field_path(location), message)
        return InputError(": ".join(filter(None, parts)), hint)

    def validate(self, model: type[M], value: object, location: Location = ()) -> M:
        try:
            return model.model_validate(value)
        except ValidationError as failure:
            errors = [self.error(location + error["loc"], explain(error)) for error in findings(failure)]
            raise InputError("\n".join(error.message for error in errors)) from None

    def _plain(self, node: nodes.Node, location: Location) -> Any:  # noqa: ANN401
        self._values += 1
        if len(location) > MAX_DEPTH or self._values > MAX_VALUES:
            raise self.error(location[:3], f"over the limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values")
        self._lines.setdefault(location, node.start_mark.line)
        if isinstance(node, nodes.SequenceNode):
            return [self._plain(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, nodes.MappingNode):
            return self._mapping(node, location)
        return self._yaml.constructor.construct_object(node)

    def _mapping(self, node: nodes.MappingNode, location: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise self.error(location, "expected a name as the key, found a list or a mapping")
            self._lines[*location, key.value] = key.start_mark.line
            if key.value in mapping:
                raise self.error((*location, key.value), "this key appears twice", "Rename or remove one.")
            mapping[key.value] = self._plain(value, (*location, key.value))
        is_merge = any(key.value == "<<" and not key.style for key, _ in node.value)  # in quotes, it is a name
        inherited = mapping.pop("<<") if is_merge and isinstance(mapping["<<"], dict) else {}
        return inherited | mapping
