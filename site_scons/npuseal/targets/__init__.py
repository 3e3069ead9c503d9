"""The boards: what each chip is, and what a device of that kind must look like."""

from typing import Literal, get_args

Runtime = Literal["timvx", "openvx"]  # what the runner and the library call
RUNTIMES: tuple[Runtime, ...] = get_args(Runtime)
