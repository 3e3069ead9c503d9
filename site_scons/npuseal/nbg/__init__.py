"""A strict, lossless parser for NBG files, the NPU's compiled graphs. See docs/bundles.md."""

from npuseal.nbg.model import Nbg, Quantisation, Region, Section, Tensor
from npuseal.nbg.parser import examine, parse

__all__ = ["Nbg", "Quantisation", "Region", "Section", "Tensor", "examine", "parse"]
