"""An approved bundle as the recipe of a Conan package, which an application can require."""

from pathlib import Path

import jinja2

from npuseal import files
from npuseal.bundle.members import header_of, library_name
from npuseal.project import Project, files_under
from npuseal.publish import DEFAULT_PREFIX
from npuseal.publish.install import load_approved, load_trust
from npuseal.publish.prefix import APPROVAL, shipped_modes
from npuseal.schema import sha256

TEMPLATES = Path(__file__).with_name("conan")


def export(project: Project, path: Path, folder: Path, trust_file: Path | None = None) -> str:
    """Write the recipe into the new `folder`, with the files that would be published. Returns its reference."""
    approved = load_approved(project, path, load_trust(project, trust_file))
    bundle, graph = approved.verified.bundle, approved.approval.graph
    contents, modes = {**bundle.members, APPROVAL: approved.envelope}, shipped_modes(bundle.manifest)
    reference = f"{library_name(graph)}-{bundle.manifest.target}/{approved.approval.release}.0".lower()
    values = {
        "reference": reference,
        "graph": graph,
        "library": library_name(graph),
        "functions": _first_and_last_calls(library_name(graph), bytes(bundle.members[header_of(graph)])),
        "digest": bundle.digest,
        "hashes": {name: sha256(contents[name]) for name in modes},
        "device_folder": f"{DEFAULT_PREFIX}/{graph}/current",
    }
    with files.new_folder(folder) as draft:
        for name, mode in modes.items():
            files.write(draft / "files" / name, contents[name], mode)
        for template in files_under(TEMPLATES):
            text = jinja2.Template(template.read_text(), undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
            files.write(draft / template.relative_to(TEMPLATES).with_suffix(""), text.render(values).encode())
    return reference


def _first_and_last_calls(library: str, header: bytes) -> list[str]:
    """Two functions that the bundle's library has. One from before there were handles has only the older two."""
    has_handles = f"{library}_create(".encode() in header
    return [f"{library}_{name}" for name in (("create", "destroy") if has_handles else ("open", "close"))]
