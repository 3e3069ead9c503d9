"""./run on a Python for which one of the extras has no wheel."""

import re

import pytest

from projects import REPOSITORY, Folder


def pins(name):
    return set(re.findall(r"(?m)^[\w.-]+==\S+", (REPOSITORY / "toolchains" / name).read_text()))


def test_the_two_locks_pin_the_same_versions():
    assert set() < pins("core.lock") < pins("requirements.lock")


@pytest.mark.slow
def test_it_goes_on_without_the_extras(tmp_path):
    checkout = Folder.checkout(tmp_path / "npuseal")
    checkout.write("toolchains/requirements.lock", f"no-wheel==1 --hash=sha256:{'0' * 64}\n")
    checkout.write("toolchains/core.lock", "")
    offline = {"NPUSEAL_HOME": str(tmp_path / "home"), "PIP_NO_INDEX": "1"}
    result = checkout.run("./run", "python", "-c", "import sys; print(sys.prefix)", env=offline)
    assert "the extras could not be installed" in result.stderr
    assert result.stdout.startswith(str(tmp_path / "home"))
