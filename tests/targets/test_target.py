"""Targets that extend others, and what a target says of its board's driver."""

import pytest

from npuseal.errors import InputError
from npuseal.project import Project
from projects import REPOSITORY

SHIPPED = Project(REPOSITORY)


def with_targets(root, **texts):
    (folder := root / "toolchains/targets").mkdir(parents=True)
    for name, text in texts.items():
        (folder / f"{name}.toml").write_text(text)
    return Project(root)


def test_tables_are_joined_and_lists_are_replaced(tmp_path):
    project = with_targets(
        tmp_path,
        stm32mp25='extends = "stm32mp25"\norigins = ["device"]\ndevice.serial = "A1"',
        ours='extends = "stm32mp25"\nchip.revision = 7\ndevice.environment.MODE = "x"',
    )
    expected = SHIPPED.target("stm32mp25").model_dump() | {"name": "ours", "origins": ("device",)}
    expected["chip"]["revision"] = 7
    expected["device"] |= {"serial": "A1", "environment": {"VIVANTE_SDK_DIR": "/usr", "MODE": "x"}}
    assert project.target("ours").model_dump() == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"a": 'extends = "imx8"'}, "a.toml: extends: unknown target 'imx8'\nDid you mean imx8mp"),
        ({"a": 'extends = ["sim"]'}, "a.toml: extends: expected the name of one target"),
        ({"a": 'extends = "a"'}, "extending itself: a -> a"),
        ({"a": 'extends = "sim"', "sim": 'extends = "a"'}, "sim.toml: extends: .* itself: a -> sim -> a"),
        ({"a": 'extends = "b"', "b": 'extends = "sim"\nchip = 3'}, "b.toml: chip"),
        ({"a": 'extends = "wave"\norigins = ["simulator"]'}, "never accepts the simulator"),
    ],
)
def test_a_wrong_base_names_its_file(tmp_path, texts, message):
    with pytest.raises(InputError, match=message):
        with_targets(tmp_path, **texts).target("a")


@pytest.mark.slow
def test_a_build_warns_of_the_usual_driver_until_its_base_names_a_newer_one(project):
    project.write("toolchains/targets/ours.toml", 'extends = "base"')
    project.write("toolchains/targets/base.toml", 'extends = "a311d"')
    warning = "version 0x00010020, but the board's usual driver is Khadas's 6.4.8, which loads no NBG version after"
    assert warning in project.scons("graph=erf_mask", "target=ours", "nbg_version=0x10020").stdout
    assert warning in project.npuseal("verify", project.bundle(target="ours")).stdout
    project.write("toolchains/targets/base.toml", 'extends = "a311d"\nfirmware.newest_nbg_version = 0x00010020')
    summary = project.scons("graph=erf_mask", "target=ours").stdout
    assert "version 0x00010020" in summary
    assert "warning" not in summary
