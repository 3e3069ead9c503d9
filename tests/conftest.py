import compileall
import os
import shutil

import pytest
from hypothesis import settings

from npuseal.execution.context import ExecutionContext
from projects import REPOSITORY, Folder

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import ONNX Runtime before npuseal does
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--exhaustive", action="store_true", help="run every test")


def pytest_collection_modifyitems(config, items):
    left_out = set() if config.getoption("--exhaustive") else {"exhaustive"}
    if left_out and not (config.getoption("--slow") or os.environ.get("CI") == "true"):
        left_out.add("slow")
    config.hook.pytest_deselected(items=[item for item in items if any(map(item.get_closest_marker, left_out))])
    items[:] = [item for item in items if not any(map(item.get_closest_marker, left_out))]


def pytest_sessionstart():
    """Hundreds of commands are started, and under PYTHONDONTWRITEBYTECODE each would compile the package again."""
    compileall.compile_dir(REPOSITORY / "site_scons", quiet=1)


def pytest_sessionfinish(session):
    """In CI a skipped test is a failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") == "true" and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nCI=true: a skipped test is a failure")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def project(tmp_path):
    """A new, empty project."""
    return Folder.create(tmp_path / "project")


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A project in which erf_mask has been built for sim. Tests must not change it."""
    folder = Folder.create(tmp_path_factory.mktemp("built"))
    folder.scons("graph=erf_mask")
    return folder


@pytest.fixture
def rebuilt(built, tmp_path):
    """A copy of the built project, to change."""
    return Folder(shutil.copytree(built.root, tmp_path / "copy"))


@pytest.fixture(scope="session")
def context():
    return ExecutionContext()
