"""From ONNX to graphs: `source` reads a model, `groups` judges each node, `part` joins them, `folder` writes them.

And back: `placement` finds approved graphs in a model, `audit` reports on that, and `session` runs it.
"""

from importlib.util import find_spec

from npuseal.errors import BlockedError

if _missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
    raise BlockedError(
        f"ONNX models need the Python package {' and '.join(_missing)}, which npuseal does not install by default",
        "Install the extra: pip install 'npuseal[onnx]'",
    )
