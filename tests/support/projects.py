"""Use npuseal as its users do: through its commands, in a project's folder."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
SHIPPED = (
    "SConstruct",
    "run",
    "pyproject.toml",
    "README.md",
    "site_scons",
    "graphs",
    "packages",
    "policy",
    "toolchains",
)


def stages_run(result):
    """The labels of the stages that a build ran."""
    return re.findall(
        r"(?m)^(graph|plan|c\+\+|policy|compile|repack|import|qualify|seal) +(?:build|dist)/", result.stdout
    )


@dataclass
class Folder:
    root: Path
    env: dict = field(default_factory=lambda: {"PYTHONPATH": str(REPOSITORY / "site_scons")})

    @classmethod
    def create(cls, root):
        root.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / "SConstruct", root)
        return cls(root)

    @classmethod
    def checkout(cls, root):
        """A copy of npuseal itself, for tests that change its code or its defaults."""
        root.mkdir(parents=True)
        for name in SHIPPED:
            source = REPOSITORY / name
            if source.is_dir():
                shutil.copytree(source, root / name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, root)
        return cls(root, {"PYTHONPATH": str(root / "site_scons")})

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, content):
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def edit(self, name, old, new):
        """Change one of the project's files, starting from npuseal's default if the project has none."""
        text = (self / name if (self / name).exists() else REPOSITORY / name).read_text()
        assert old in text
        return self.write(name, text.replace(old, new))

    def run(self, *command, status=0, env=None, timeout=600, **options):
        """Returns the finished process, with `output` holding both of its streams."""
        result = subprocess.run(
            [str(word) for word in command],
            cwd=self.root,
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **options,
        )
        result.output = result.stdout + result.stderr
        assert "Traceback" not in result.output, result.output
        assert status is None or result.returncode == status, result.output
        return result

    def scons(self, *arguments, **options):
        return self.run(sys.executable, "-m", "SCons", "-Q", *arguments, **options)

    def npuseal(self, *arguments, **options):
        return self.run(sys.executable, "-m", "npuseal", *arguments, **options)

    def bundle(self, graph="erf_mask", target="sim"):
        return self / f"dist/{graph}-{target}.tar"

    def digest(self, graph="erf_mask", target="sim"):
        return hashlib.sha256(self.bundle(graph, target).read_bytes()).hexdigest()
