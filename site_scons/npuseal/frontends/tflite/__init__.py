"""From TFLite to ONNX.

`reader` checks a file, and `resolve` fixes its shapes. `operators` rewrites each operator, and `translate` joins them.
"""

from npuseal.errors import require_extra

require_extra("tflite", "TFLite models", "tflite", "ai_edge_litert", "onnx")
