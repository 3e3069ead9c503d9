"""Give every tensor of a translated graph an encoding that the NPU has. It serves every front end.

`quantiser` is the way in. Its default is the `search`, which goes through these in turn:

1. `equalise` evens out the channels of neighbouring layers.
2. `statistics` notes each tensor's range, and how each layer's inputs vary together.
3. `weights` rounds each layer's weights so that their errors cancel.
4. `sensitivity` finds, by `gradients`, what each rounding costs at the outputs, and the ranges that cost least.
5. `widths` spends the budget of cycles on 16 bits where they gain most.
6. `legalise` makes a valid graph of a choice, which the vendor's compiler and the chip's reference then judge.
"""

from typing import Literal

Method = Literal["search", "minmax", "percentile", "float16"]
DEFAULT_METHOD: Method = "search"
DEFAULT_BUDGET = 1.5  # times the cycles of the graph in 8 bits
