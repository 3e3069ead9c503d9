"""provenance.json (SLSA v1) and sbom.json (CycloneDX 1.6). Neither says anything of the machine or the time.

A verifier checks what they say of the bundle and its tools, and not how: another release may write them differently.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from npuseal.bundle.archive import ALTERED
from npuseal.bundle.manifest import Claims
from npuseal.bundle.seal import Bundle
from npuseal.errors import InputError, RefusedError
from npuseal.schema import Model, Sha256, canonical, validate
from npuseal.text import load_json

# Where each record states facts, by the paths that `leaves` gives. What stands elsewhere is the writer's own affair.
FACTS = re.compile(
    r"""_type | predicateType | subject\[.* | predicate\.buildDefinition\.(ex|in)ternalParameters\.
        (graph|target|origin|linked_against|[\w.]+\.sha256)
      | bomFormat | metadata\.component\.name | metadata\.tools\.components\[0]\.(name|version)
      | components\[\d+]\.(name|version|scope|hashes\[0].*)""",
    re.VERBOSE,
)
RECORDS = ("provenance.json", "sbom.json")


class Package(Model):
    name: str
    version: str
    sha256: Sha256
    purl: str = ""  # this and the licence are for the SBOM alone
    license: str = ""


@dataclass(frozen=True)
class Tools:
    npuseal: str
    packages: tuple[Package, ...]

    @classmethod
    def of(cls, npuseal: str, locked: Iterable[Mapping[str, Any]]) -> "Tools":
        """Where a package was fetched is the machine's affair, and is not kept."""
        fields = ("name", "version", "sha256", "license")
        distinct = {Package(**{key: each[key] for key in fields if key in each}, purl=_purl(each)) for each in locked}
        return cls(npuseal, tuple(sorted(distinct, key=lambda each: (each.name, each.version, each.sha256))))


def _purl(locked: Mapping[str, Any]) -> str:
    name, version = (quote(locked[key], safe="") for key in ("name", "version"))
    if "build" not in locked:
        return f"pkg:pypi/{name}@{version}"
    return f"pkg:conda/{name}@{version}?build={locked['build']}&channel=conda-forge&subdir={locked['subdir']}"


def records(claims: Claims, hashes: Mapping[str, str], tools: Tools) -> dict[str, bytes]:
    """`hashes` are those of the other sealed files."""
    made = {name: hashes[name] for name in sorted(hashes) if name == "graph.nb" or name.startswith(("bin/", "lib/"))}
    return {
        "provenance.json": canonical(_provenance(claims, hashes, made, tools)),
        "sbom.json": canonical(_sbom(claims, made, tools)),
    }


def read_tools(bundle: Bundle) -> Tools:
    source = f"{bundle.source}: provenance.json"
    try:
        predicate = load_json(bundle.member("provenance.json"), source)["predicate"]
        packages = [
            validate(Package, {"name": each["name"], **each["annotations"], **each["digest"]}, source)
            for each in predicate["buildDefinition"]["resolvedDependencies"]
        ]
        tools = Tools(str(predicate["runDetails"]["builder"]["version"]["npuseal"]), tuple(packages))
        canonical([tools.npuseal, *map(dict, packages)])  # JSON can spell text that is not Unicode
    except (InputError, KeyError, TypeError, ValueError):
        raise RefusedError(f"{source}: expected SLSA provenance that names the build's tools", ALTERED) from None
    return tools


def check_records(bundle: Bundle) -> None:
    for name, expected in records(bundle.manifest, bundle.manifest.files, read_tools(bundle)).items():
        if bundle.member(name) == expected:
            continue
        source = f"{bundle.source}: {name}"
        try:
            stated = load_json(bundle.member(name), source)
            wanted, found = (dict(leaves(each)) for each in (load_json(expected, source), stated))
            is_canonical = canonical(stated) == bundle.member(name)
        except (InputError, RecursionError, ValueError):
            raise RefusedError(f"{source} is not valid JSON", ALTERED) from None
        for path in filter(FACTS.fullmatch, wanted | found):
            if wanted.get(path) != found.get(path):
                values = f"expected {wanted.get(path, 'nothing')}, found {found.get(path, 'nothing')!s:.80}"
                raise RefusedError(f"{source} does not describe this bundle: {path}: {values}", ALTERED)
        if not is_canonical:
            raise RefusedError(f"{source} is not canonical JSON", ALTERED)


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each plain value in some JSON, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def _provenance(claims: Claims, hashes: Mapping[str, str], made: Mapping[str, str], tools: Tools) -> dict[str, Any]:
    # The graph's hash stands for the command line's parameters: one that changes nothing must not change a digest.
    given = ("graph.json", "constants.bin", *(["graph.nb"] if claims.origin == "imported" else []))
    sources = {name: {"sha256": hashes[name]} for name in given}
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": digest}} for name, digest in made.items() if name not in given],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "urn:npuseal:build:1",
                "externalParameters": {"graph": claims.graph, "target": claims.target, **sources},
                "internalParameters": {"origin": claims.origin, "linked_against": claims.linked_against},
                "resolvedDependencies": [
                    {"name": each.name, "digest": {"sha256": each.sha256}, "annotations": {"version": each.version}}
                    for each in tools.packages
                ],
            },
            "runDetails": {"builder": {"id": "urn:npuseal:builder", "version": {"npuseal": tools.npuseal}}},
        },
    }


def _sbom(claims: Claims, made: Mapping[str, str], tools: Tools) -> dict[str, Any]:
    """Written directly, as importing CycloneDX's library would add 0.1 s to every seal and verify."""

    def component(kind: str, name: str, digest: str, **more: object) -> dict[str, Any]:
        stated = {key: value for key, value in more.items() if value}
        return {"type": kind, "name": name, "hashes": [{"alg": "SHA-256", "content": digest}], **stated}

    def file(name: str, digest: str) -> dict[str, Any]:
        purl = f"pkg:generic/{claims.graph}-{claims.target}/{quote(name.rpartition('/')[2])}?checksum=sha256:{digest}"
        return component("file", name, digest, scope="required", purl=purl)

    def tool(each: Package) -> dict[str, Any]:
        """Its scope is CycloneDX's word for what is not there at run time. Not every licence is an SPDX expression."""
        licenses = each.license and [{"license": {"name": each.license}}]
        more = {"version": each.version, "scope": "excluded", "purl": each.purl, "licenses": licenses}
        return component("library", each.name, each.sha256, **more)

    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": {"type": "application", "name": f"{claims.graph}-{claims.target}"},
            "tools": {"components": [{"type": "application", "name": "npuseal", "version": tools.npuseal}]},
        },
        "components": [*map(file, made, made.values()), *map(tool, tools.packages)],
    }
