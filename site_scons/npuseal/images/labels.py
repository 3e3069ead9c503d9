"""SELinux labels for what is new in a labelled image. Without one, a device's policy would deny it to everybody."""

import posixpath
import re
from dataclasses import dataclass, replace
from functools import cached_property

from npuseal.errors import RefusedError
from npuseal.images.tree import Change, Changes, NewFile, NewFolder, NewLink, Removal, Tree, with_folders

KINDS = {NewFile: "--", NewFolder: "-d", NewLink: "-l"}
ANDROID_RULES = ("/system/etc/selinux/plat_file_contexts", "/vendor/etc/selinux/vendor_file_contexts")

Rule = list[str]  # a pattern, perhaps a kind, and a label


def labelled(tree: Tree, changes: Changes) -> Changes:
    """Each gets the label that the image's file_contexts gives it, or else that of the folder it goes into."""
    changes, contexts = with_folders(tree, changes), FileContexts(tree)
    result: dict[str, Change] = {}
    for path, change in changes.items():
        parent = posixpath.dirname(path)
        inherited = (result[parent].label or None) if parent in result else tree.label(parent)
        if inherited is None or isinstance(change, Removal):
            result[path] = change
            continue
        label = _look_up(contexts.rules, contexts.alias(path), KINDS[type(change)])
        result[path] = replace(change, label=label or inherited)
    return result


@dataclass(frozen=True)
class FileContexts:
    """An image's files of that name, as libselinux reads them."""

    tree: Tree

    @cached_property
    def rules(self) -> list[Rule]:
        """In the order in which they are tried: plain names before patterns, and later lines first."""
        names = [self._base + each for each in ("", ".homedirs", ".local")] if self._base else ANDROID_RULES
        return sorted(self._lines(*names), key=lambda rule: bool(re.search(r"(?<!\\)[.^$?*+|\[({]", rule[0])))

    def alias(self, path: str) -> str:
        """The path whose label this one has. The machine's own substitutions come before the distribution's."""
        for lines in self._substitutions:
            source, result, *_ = next((each for each in lines if f"{path}/".startswith(f"{each[0]}/")), ["", ""])
            path = (result.rstrip("/") + path.removeprefix(source)) or "/"
        return path

    @cached_property
    def _substitutions(self) -> list[list[Rule]]:
        return [self._lines(self._base + each) for each in (".subs", ".subs_dist") if self._base]

    @cached_property
    def _base(self) -> str:
        policy = re.search(rb"(?m)^\s*SELINUXTYPE=(\S+)", self.tree.read_if_file("/etc/selinux/config") or b"")
        return f"/etc/selinux/{policy[1].decode(errors='replace')}/contexts/files/file_contexts" if policy else ""

    def _lines(self, *names: str) -> list[Rule]:
        text = b"\n".join(self.tree.read_if_file(name) or b"" for name in names).decode(errors="replace")
        lines = (line.split() for line in reversed(text.splitlines()))
        return [words for words in lines if len(words) > 1 and not words[0].startswith("#")]


def _look_up(rules: list[Rule], path: str, kind: str) -> str:
    for pattern, *kinds, label in rules:
        stem = re.match(r"/\w+(?=/[^?*{]|$)", pattern)  # most rules are for another folder, and compiling is slow
        if (stem and not path.startswith(stem[0])) or kinds not in ([], [kind]):
            continue
        try:
            if re.fullmatch(pattern, path):
                return "" if label == "<<none>>" else label
        except re.error as error:
            raise RefusedError(
                f"the image's file_contexts has a pattern that cannot be read: {pattern}: {error}"
            ) from None
    return ""
