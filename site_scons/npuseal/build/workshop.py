"""The first release's name for `ExecutionContext`, which programs written for it still import."""

from pathlib import Path

from npuseal.build.compiler import choose_compiler
from npuseal.build.options import Options
from npuseal.devices.device import Device
from npuseal.devices.simulator import SimulatorFiles
from npuseal.execution.context import ExecutionContext
from npuseal.targets.target import Target


class Workshop(ExecutionContext):
    def __init__(self, options: Options | None = None, records: Path = ExecutionContext.records) -> None:
        self.options = options or Options()
        super().__init__(self.options, records)

    @property
    def parts(self) -> SimulatorFiles:
        return self.simulator_files

    def compiler(self, target: Target) -> Device:
        return choose_compiler(self, target, self.options.compiler)
