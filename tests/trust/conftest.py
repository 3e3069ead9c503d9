import pytest
from click.testing import CliRunner

from bundles import verified
from npuseal.cli import commands


@pytest.fixture(scope="module")
def data(built):
    return built.bundle().read_bytes()


@pytest.fixture(scope="module")
def checked(data):
    return verified(data)


@pytest.fixture
def cli(project, data, monkeypatch):
    """Runs a command in this process, for speed, in a project with b.tar and the trusted key ann."""
    monkeypatch.chdir(project.root)
    monkeypatch.delenv("NPUSEAL_KEY_PASSPHRASE", raising=False)

    def run(line, status=0, passphrase=None):
        result = CliRunner().invoke(commands, line, env={"NPUSEAL_KEY_PASSPHRASE": passphrase}, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    project.write("b.tar", data)
    run("keygen --out ann")
    run("trust add ann.pub")
    return run
