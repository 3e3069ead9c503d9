"""Run a program with no network, no devices, no host files, a read-only root and seven limits."""

from npuseal.sandbox.bubblewrap import Bubblewrap
from npuseal.sandbox.docker import Docker
from npuseal.sandbox.engine import Engine
from npuseal.sandbox.job import Channel, Job, Sandbox
from npuseal.sandbox.limits import Limits, Outcome

__all__ = ["Bubblewrap", "Channel", "Docker", "Engine", "Job", "Limits", "Outcome", "Sandbox"]
