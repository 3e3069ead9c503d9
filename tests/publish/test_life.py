"""A product's life, from the image that the first release published."""

import json
import shutil

import pytest

from stored import unpacked

OLD, CURRENT = "dist/table-1-sim.tar", "dist/table-sim.tar"


@pytest.fixture
def product(tmp_path):
    """Its image keeps only `table`, with its two versions, since every other graph would slow each audit."""
    project = unpacked("1", tmp_path)
    record = json.loads((path := project / "root/opt/npuseal/image.json").read_text())
    for name in set(record["graphs"]) - {"table"}:
        shutil.rmtree(path.with_name(name))
    path.unlink()
    path.write_text(json.dumps(record | {"graphs": {"table": record["graphs"]["table"]}}))
    return project


def audit(product, status=0):
    report = json.loads(product.npuseal("audit", "root", "--json", status=status).stdout)
    return report["record"]["graphs"]["table"], [problem["kind"] for problem in report["problems"]]


def publish(product, *words, status=0):
    return product.npuseal("publish", *words, "--image", "root", status=status).output


def approve(product, bundle, release):
    product.npuseal("approve", bundle, "--key", "new.key", "--release", release)


@pytest.mark.slow
def test_an_image_lasts_through_new_policies_keys_and_versions(product):
    old, current = product.digest("table-1"), product.digest("table")
    publish(product, "dist/windows-sim.tar")
    assert audit(product) == ({"published": sorted([old, current]), "history": [old, current]}, [])

    # A tighter policy that the bundles pass voids nothing. One that they fail stops them.
    product.write("policy/run.toml", 'extends = "run"\n[rules.forbidden-imports]\nadd.forbidden = ["mprotect"]')
    assert "approved under another policy, and passes" in publish(product, "dist/matrices-sim.tar")
    assert audit(product)[1] == []
    product.edit("policy/run.toml", "mprotect", "write")
    assert set(audit(product, 1)[1]) == {"refused"}
    product.edit("policy/run.toml", "write", "mprotect")

    # The key is replaced.
    product.npuseal("keygen", "--out", "new")
    (first,) = json.loads(product.npuseal("trust", "list", "--json").stdout)["keys"]
    product.npuseal("trust", "add", "new.pub")
    product.npuseal("trust", "remove", first["id"])
    assert audit(product, 1)[1] == ["untrusted"] * 3
    for bundle, release in ((CURRENT, 5), ("dist/windows-sim.tar", 1), ("dist/matrices-sim.tar", 1)):
        approve(product, bundle, release)
    assert "Published into" in publish(product, CURRENT, "dist/windows-sim.tar", "dist/matrices-sim.tar")
    assert f"who approved its earlier version {old}" in product.npuseal("audit", "root").stdout
    assert len(list((product / "root/opt/npuseal/table/current").glob("approval*.json"))) == 2
    assert "--approval-only" in product.npuseal("rollback", "table", "--image", "root", status=1).stderr
    approve(product, OLD, 2)
    assert "at release 5 in the image, and this is 2" in publish(product, OLD, status=1)
    publish(product, OLD, "--approval-only")
    assert audit(product) == ({"published": sorted([old, current]), "history": [old, current]}, [])

    # Today's npuseal builds an upgrade, which turns out to be bad.
    product.scons("graph=table")
    approve(product, CURRENT, 6)
    publish(product, CURRENT)
    assert audit(product)[0]["history"] == [old, current, product.digest("table")]
    product.npuseal("revoke", CURRENT)
    assert audit(product, 1)[1] == ["revoked"]
    assert "revoked" in product.npuseal("prune", "--image", "root", status=1).stderr
    product.npuseal("rollback", "table", "--image", "root")
    assert audit(product)[0]["history"] == [old, current]

    product.npuseal("prune", "table", "--image", "root", "--keep", "1")
    assert audit(product) == ({"published": sorted([old, current]), "history": [old, current]}, [])
    assert json.loads(product.npuseal("prune", "--image", "root", "--json").stdout)["removed"] == {"table": [old]}
    assert audit(product) == ({"published": [current], "history": [current]}, [])
    assert "Nothing to remove" in product.npuseal("prune", "--image", "root").stdout
    assert "passed" in product.npuseal("run", "--image", "root", "table", "qualify").stdout


def test_an_audit_refuses_what_verify_refuses(product):
    product.write("toolchains/targets/sim.toml", 'extends = "sim"\norigins = ["device"]')
    for command in (["verify", CURRENT], ["audit", "root"], ["rollback", "table", "--image", "root"]):
        assert "its NBG's origin is simulator" in product.npuseal(*command, status=1).output


def test_a_trust_file_can_demand_the_very_same_policy(product):
    product.edit("policy/trust.json", '"threshold"', '"same_policy": true, "threshold"')
    assert audit(product)[1] == []
    product.write("policy/run.toml", 'extends = "run"\n[rules.allowed-imports]\nadd.allowed = ["pipe"]')
    assert "approved under another policy" in publish(product, "dist/windows-sim.tar", status=1)
    assert audit(product, 1)[1] == ["refused"]


def test_a_rule_that_is_newer_than_a_bundle_is_named(product):
    def verify(policy, status=0):
        product.write("policy/library.toml", f'extends = "library"\n{policy}')
        return product.npuseal("verify", CURRENT, status=status).output

    assert "had no rule watchdog" in verify("[rules.watchdog]", 1)
    assert "not checked   the rule watchdog on lib/" in verify("[since_format_2.watchdog]")
    assert "not checked: table: the rule watchdog" in product.npuseal("audit", "root").stdout


def test_an_earlier_approval_that_was_altered_fails_an_audit(product):
    path = product / f"root/opt/npuseal/table/{product.digest('table-1')}/approval.json"
    envelope = json.loads(path.read_text())
    envelope["signatures"][0]["sig"] = "AAAA"
    for name in ("approval.json", "approval.0123456789abcdef.json"):
        path.with_name(name).unlink(missing_ok=True)
        product.write(path.with_name(name), json.dumps(envelope)).chmod(0o444)
    assert audit(product, 1)[1] == ["extra", "untrusted"]


@pytest.mark.slow
def test_libraries_and_prefixes_on_other_partitions(product):
    product.write("root/etc/fstab", "/dev/mmcblk0p3 /data ext4 defaults 0 2\n")
    product.write("root/etc/ld.so.conf", "/vendor/lib\n")
    product.write("vendor/lib/libtim-vx.so", (product / "root/lib64/libtim-vx.so").read_bytes())
    (product / "root/lib64/libtim-vx.so").unlink()
    (product / "data").mkdir()
    place = [CURRENT, "--prefix", "/data/npu"]
    assert "libtim-vx.so, which is missing" in publish(product, *place, status=1)
    assert "warning" not in publish(product, *place, "--mount", "/vendor=vendor", "--mount", "/data=data")
    assert (product / "data/npu/table/current").is_symlink()
    assert "fstab mounts something on /data" in publish(product, *place, "--mount", "/vendor=vendor")
    assert "expected /FOLDER=FILE" in publish(product, *place, "--mount", "vendor", status=2)
