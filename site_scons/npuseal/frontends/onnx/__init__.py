"""From ONNX to a graph, by translation alone: no value is rounded.

`loading` reads a file into onnx-ir, and `simplify` applies the `rewrites`. `convert` then makes a graph's node of each
of the model's, and `part` joins them.
"""

import logging
import os

from npuseal.errors import require_extra

require_extra("onnx", "ONNX models", "onnx", "onnx_ir", "onnxscript", "onnxruntime")

# ONNX Runtime reads this as it is imported. Without it, it stores a device id in the user's home and tries the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for _library in ("onnx_ir", "onnxscript"):  # they warn of each node that they leave as it is
    logging.getLogger(_library).setLevel(logging.ERROR)
