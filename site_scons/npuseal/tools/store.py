"""What no graph affects is built once for each user, under a digest of all that went into it."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from npuseal import files
from npuseal.project import home

logger = logging.getLogger(__name__)


def built_once(name: str, inputs: Iterable[str], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for these inputs. It appears whole or not at all."""
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:20]
    folder = home() / "built" / f"{name}-{key}"
    if not folder.is_dir():
        with files.locked(home() / "built" / "locks" / folder.name):
            if not folder.is_dir():
                partial = folder.with_name(f"{folder.name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                logger.info("building %s, once", folder)
                build(partial)
                for path in (partial, *partial.rglob("*")):
                    # The sandbox reads these as another user, whatever the umask was.
                    path.chmod(0o755 if path.is_dir() or os.access(path, os.X_OK) else 0o644)
                    files.sync(path)
                partial.rename(folder)
    return folder
