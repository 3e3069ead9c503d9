"""A stand-in for a user's AArch64 TIM-VX, of which there is no public build: the bridge, without its mark."""

import shutil

from npuseal.bundle.libraries import BRIDGE_MARK


def standin_sdk(context, folder):
    interface = context.simulator_files.interface
    shutil.copytree(interface.include / "tim", folder / "include/tim")
    (folder / "lib").mkdir()
    (folder / "lib/libtim-vx.so").write_bytes(interface.library.read_bytes().replace(BRIDGE_MARK, BRIDGE_MARK.upper()))
    return folder
