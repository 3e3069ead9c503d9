"""Where each release of TIM-VX keeps the virtual methods that npuseal's programs call."""

from typing import NamedTuple


class Layout(NamedTuple):
    releases: str
    create_tensor: int
    compile: int

    @property
    def vtables(self) -> dict[str, int]:
        return {
            "Context::CreateGraph": 16,
            "Graph::CreateTensor": self.create_tensor,
            "Graph::Compile": self.compile,
            "Graph::CompileToBinary": self.compile + 8,
            "Graph::Run": self.compile + 16,
            "Tensor::CopyDataToTensor": 56,
            "Tensor::CopyDataFromTensor": 64,
        }


CURRENT = Layout("1.1.88 to 1.2.22", 24, 56)
PREVIOUS = Layout("1.1.57", 16, 48)
RELEASES = {"1.1.57": PREVIOUS, "1.1.88": CURRENT, "1.2.2": CURRENT, "1.2.6": CURRENT, "1.2.22": CURRENT}

# These have a smaller TensorSpec and other numbers for the data types, so npuseal does not build for them.
OLDER = (Layout("1.1.50", 16, 48), Layout("1.1.37 to 1.1.42", 16, 40), Layout("1.1.30 to 1.1.34", 16, 32))
WAY_FORWARD = "Build with runtime=openvx, which needs no TIM-VX, or with sdk=DIR and a TIM-VX of 1.1.57 or later."
