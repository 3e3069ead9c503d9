import json
import re
import shutil

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL

from bundles import resealed, verified
from npuseal.bundle.provenance import RECORDS
from npuseal.bundle.seal import open_bundle
from npuseal.errors import RefusedError
from npuseal.tools import BUILD_TOOLS
from projects import Folder

MADE = ("bin/compile", "bin/run", "graph.nb", "lib/libnpuseal_erf_mask.so")


@pytest.fixture(scope="module")
def data(built):
    return built.bundle().read_bytes()


@pytest.fixture(scope="module")
def bundle(data):
    return open_bundle(data, "b.tar")


def test_the_provenance_names_what_was_made_and_every_locked_tool(bundle):
    statement = json.loads(bytes(bundle.member("provenance.json")))
    assert statement["subject"] == [{"name": n, "digest": {"sha256": bundle.manifest.files[n]}} for n in MADE]
    tools = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert [(each["name"], each["annotations"]["version"], each["digest"]["sha256"]) for each in tools] == sorted(
        {(each["name"], each["version"], each["sha256"]) for tool in BUILD_TOOLS for each in tool.packages()}
    )


def test_the_sbom_is_valid_cyclonedx(bundle):
    text = bytes(bundle.member("sbom.json")).decode()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    assert not re.search("serialNumber|timestamp", text)


def test_each_component_has_a_purl_and_the_licence_that_its_package_states(bundle):
    components = {each["name"]: each for each in json.loads(bytes(bundle.member("sbom.json")))["components"]}
    purls = {name: PackageURL.from_string(each["purl"]) for name, each in components.items()}
    assert {each.type for each in purls.values()} == {"conda", "generic", "pypi"}
    assert (purls["bubblewrap"].name, purls["bubblewrap"].version) == (
        "bubblewrap",
        components["bubblewrap"]["version"],
    )
    assert "LGPL" in components["bubblewrap"]["licenses"][0]["license"]["name"]


def test_the_only_urls_name_formats(bundle):
    urls = re.findall(rb'\w+://[^"]*', b"".join(bundle.member(name) for name in RECORDS))
    assert urls == [b"https://in-toto.io/Statement/v1", b"https://slsa.dev/provenance/v1"]


def test_arguments_that_leave_the_graph_alone_leave_the_digest_alone(built, tmp_path):
    copy = Folder(shutil.copytree(built.root, tmp_path / "copy"))
    copy.bundle().unlink()
    copy.scons("graph=erf_mask", "param.bins=481", "limit.files=200")
    assert copy.digest() == built.digest()


@pytest.mark.parametrize(
    ("record", "name"), [*((record, name) for record in RECORDS for name in MADE), ("provenance.json", "graph.json")]
)
def test_a_record_of_other_files_is_refused(data, bundle, record, name):
    digest = bundle.manifest.files[name]
    with pytest.raises(RefusedError, match=f"{record} does not describe this bundle: .*expected {digest}, found 0000"):
        verified(resealed(data, {record: lambda text: text.replace(digest.encode(), b"0" * 64)}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"provenance.json": None}, "missing.*provenance.json"),
        ({"sbom.json": None}, "missing.*sbom.json"),
        ({"provenance.json": b"[]"}, "expected SLSA provenance"),
        ({"provenance.json": lambda text: text.replace(b"bubblewrap", rb"\ud800")}, "expected SLSA provenance"),
        ({"provenance.json": lambda text: text + b"\n"}, "not canonical"),
        ({"sbom.json": b"{"}, "not valid JSON"),
        ({"sbom.json": lambda text: text.replace(b"bubblewrap", b"other")}, "expected bubblewrap, found other"),
    ],
)
def test_a_missing_or_malformed_record_is_refused(data, files, message):
    with pytest.raises(RefusedError, match=message):
        verified(resealed(data, files))
