"""Cross-compile, check and seal graphs for VeriSilicon NPUs."""

__version__ = "0.1.0"
