"""From ONNX to a graph.

`source` reads a model, and `rewrites` simplify it. `quantiser` gives codes to whatever lacks them. `qdq` then converts
each node, and `part` joins them.
"""

from importlib.util import find_spec

from npuseal.errors import BlockedError

if _missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
    raise BlockedError(
        f"ONNX models need the Python package {' and '.join(_missing)}, which npuseal does not install by default",
        "Install the extra: pip install 'npuseal[onnx]'",
    )
