"""A runtime is the vendor's interface that the runner and the application's library call. This module is light."""

from dataclasses import dataclass
from typing import Literal

RuntimeName = Literal["timvx", "openvx", "viplite"]


@dataclass(frozen=True)
class Runtime:
    """All that npuseal knows of one runtime.

    Attributes:
        title: Its name, for people.
        source: The C++ file in backend/native/src that makes its calls.
        libraries: The names under which a system may have its library.
        policy_suffix: Follows `run` and `library` in the names of its policies.
        bridge: Begins the names of its guest and its server in backend/native/bridge.
        simulator_library: What that server links against.

    """

    title: str
    source: str
    libraries: tuple[str, ...]
    policy_suffix: str
    bridge: str
    simulator_library: str

    def policy(self, kind: str) -> str:
        """For a kind of binary. Only TIM-VX compiles, whatever runs the result."""
        return kind if kind == "compile" else kind + self.policy_suffix


TIMVX = Runtime("TIM-VX", "vx", ("libtim-vx.so",), "", "", "libtim-vx.so")
OPENVX = Runtime("OpenVX", "openvx", ("libOpenVX.so.1", "libOpenVX.so"), "-openvx", "openvx_", "libOpenVX.so.1")
VIPLITE = Runtime("VIPLite", "viplite", ("libNBGlinker.so", "libVIPlite.so"), "-viplite", "viplite_", "libOpenVX.so.1")
RUNTIMES: dict[RuntimeName, Runtime] = {"timvx": TIMVX, "openvx": OPENVX, "viplite": VIPLITE}
DRIVERS = (OPENVX, VIPLITE)  # those that load an NBG themselves. A target's `abi` names the library of each
DRIVER_LIBRARIES = tuple(name for each in DRIVERS for name in each.libraries)
