"""Approved graphs inside an ONNX model: `placement` finds them, `audit` reports on that, and `session` runs it."""

import npuseal.frontends.onnx  # noqa: F401 - says what to install, if the extra is missing
