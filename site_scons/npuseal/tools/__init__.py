"""The pinned native tools, fetched by Conan on first use, and what npuseal builds from them once."""

from npuseal.tools.packages import BUILD_TOOLS, Tool, conan, require
from npuseal.tools.store import built_once

__all__ = ["BUILD_TOOLS", "Tool", "built_once", "conan", "require"]
