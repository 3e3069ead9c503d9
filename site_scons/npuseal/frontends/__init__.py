"""Each way of writing a graph down, translated into a `Graph`."""

from typing import Literal

Method = Literal["minmax", "percentile", "float16"]  # of quantising a float model
