"""Cross-compile, check and seal graphs for VeriSilicon NPUs.

The names in `__all__` are the public API. Each is imported on first use, as a build with nothing to do must start fast.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npuseal import files, runtime
    from npuseal.devices.device import Device, Task
    from npuseal.errors import BlockedError, InputError, NpusealError, RefusedError
    from npuseal.execution.context import ExecutionContext
    from npuseal.execution.settings import Settings
    from npuseal.frontends.yaml.write import save_graph
    from npuseal.graph.builder import GraphBuilder
    from npuseal.graph.model import Array, Encoding, Graph, Node, Tensor
    from npuseal.importer import Imported, import_model
    from npuseal.project import Project
    from npuseal.runtime import Session
    from npuseal.sandbox.limits import Limits, Outcome

__version__ = "0.1.0"
__all__ = [
    "Array",
    "BlockedError",
    "Device",
    "Encoding",
    "ExecutionContext",
    "Graph",
    "GraphBuilder",
    "Imported",
    "InputError",
    "Limits",
    "Node",
    "NpusealError",
    "Outcome",
    "Project",
    "RefusedError",
    "Session",
    "Settings",
    "Task",
    "Tensor",
    "files",
    "import_model",
    "runtime",
    "save_graph",
]

# The public names that each module holds. The other two are modules themselves.
_EXPORTS = {
    "devices.device": ("Device", "Task"),
    "errors": ("BlockedError", "InputError", "NpusealError", "RefusedError"),
    "execution.context": ("ExecutionContext",),
    "execution.settings": ("Settings",),
    "importer": ("Imported", "import_model"),
    "frontends.yaml.write": ("save_graph",),
    "graph.builder": ("GraphBuilder",),
    "graph.model": ("Array", "Encoding", "Graph", "Node", "Tensor"),
    "project": ("Project",),
    "runtime": ("Session",),
    "sandbox.limits": ("Limits", "Outcome"),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
