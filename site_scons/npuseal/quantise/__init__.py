"""Give every tensor of a translated graph an encoding that the NPU has. It serves every front end.

`quantiser` is the way in. No encoding that the model has is changed, unless the NPU lacks it.
"""

from typing import Literal

Method = Literal["minmax", "percentile", "float16"]
DEFAULT_METHOD: Method = "minmax"
