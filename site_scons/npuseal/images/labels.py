"""SELinux labels for what is new in a labelled image. Without one, a device's policy would deny it to everybody."""

import posixpath
import re
from dataclasses import replace

from npuseal.errors import RefusedError
from npuseal.images.tree import Change, Changes, NewFile, NewFolder, NewLink, Removal, Tree, with_folders

KINDS = {NewFile: "--", NewFolder: "-d", NewLink: "-l"}
ANDROID_RULES = ("/system/etc/selinux/plat_file_contexts", "/vendor/etc/selinux/vendor_file_contexts")

Rule = list[str]  # a pattern, perhaps a kind, and a label


def labelled(tree: Tree, changes: Changes) -> Changes:
    """Each gets the label that the image's file_contexts gives it, or else that of the folder it goes into."""
    changes, rules = with_folders(tree, changes), None
    result: dict[str, Change] = {}
    for path, change in changes.items():
        parent = posixpath.dirname(path)
        inherited = (result[parent].label or None) if parent in result else tree.label(parent)
        if inherited is None or isinstance(change, Removal):
            result[path] = change
            continue
        rules = _rules(tree) if rules is None else rules
        result[path] = replace(change, label=_look_up(rules, path, KINDS[type(change)]) or inherited)
    return result


def _rules(tree: Tree) -> list[Rule]:
    """In the order in which libselinux tries them: plain names before patterns, and later lines first."""
    policy = re.search(rb"(?m)^\s*SELINUXTYPE=(\S+)", tree.read_if_file("/etc/selinux/config") or b"")
    base = f"/etc/selinux/{policy[1].decode(errors='replace')}/contexts/files/file_contexts" if policy else ""
    text = b"\n".join(tree.read_if_file(name) or b"" for name in ((base, f"{base}.local") if base else ANDROID_RULES))
    rules = [words for line in text.decode(errors="replace").splitlines() if len(words := line.split()) > 1]
    rules = [rule for rule in reversed(rules) if not rule[0].startswith("#")]
    return sorted(rules, key=lambda rule: bool(re.search(r"(?<!\\)[.^$?*+|\[({]", rule[0])))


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
