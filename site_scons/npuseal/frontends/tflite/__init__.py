"""From TFLite to ONNX.

`reader` checks a file, and `resolve` fixes its shapes. `operators` rewrites each operator, and `translate` joins them.
"""

from importlib.util import find_spec

from npuseal.errors import BlockedError

if _missing := [name for name in ("tflite", "ai_edge_litert", "onnx") if find_spec(name) is None]:
    raise BlockedError(
        f"TFLite models need the Python package {' and '.join(_missing)}, which npuseal does not install by default",
        "Install the extra: pip install 'npuseal[tflite]'",
    )
