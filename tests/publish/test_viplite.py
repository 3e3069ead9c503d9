"""runtime=viplite, for Allwinner's chips: through its bridge, and on the vendor's own libraries where they are."""

import json
import shutil

import numpy as np
import pytest

from binaries import CROSS
from boards import FIRMWARE, real_driver, root_with
from bundles import DEFAULTS, resealed, verified
from cases import CASES
from npuseal import runtime
from npuseal.errors import RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.graph.passes import run_passes
from npuseal.policy.elf import parse_elf
from projects import Folder
from sketches import Sketch, prober
from standins import standin, standin_root  # noqa: F401

BOARDS = {"a733": ("2.0", "libNBGlinker.so", 0x10020), "t527": ("1.13", "libVIPlite.so", 0x1001E)}
BUNDLE = "dist/conv-a733.tar"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop, sketch = Folder.create(tmp_path_factory.mktemp("shop")), Sketch()
    shop.write("graphs/conv/graph.yaml.j2", sketch.text(CASES["Conv"](sketch), CASES["Exp"](sketch)))
    for name, content in sketch.files.items():
        shop.write(f"graphs/conv/{name}", content)
    assert shop.scons("graph=conv", "target=a733,t527").stdout.count("exact: equal to the chip's own arithmetic") == 2
    shop.npuseal("keygen", "--out", "k")
    shop.npuseal("trust", "add", "k.pub")
    for target in BOARDS:
        shop.npuseal("approve", f"dist/conv-{target}.tar", "--key", "k.key")
    return shop


@pytest.mark.parametrize("target", BOARDS)
def test_each_board_gets_its_own_library_and_container(shop, target):
    found, (_, library, version) = verified((shop / f"dist/conv-{target}.tar").read_bytes()), BOARDS[target]
    assert [report.policy for report in found.reports.values()] == ["compile", "run-viplite", "library-viplite"]
    assert int.from_bytes(found.bundle.member("graph.nb")[4:8], "little") == version
    for name in ("bin/run", "lib/libnpuseal_conv.so"):
        needed = parse_elf(found.bundle.member(name), name).needed
        assert [each for each in needed if not each.startswith(("libc.", "libpthread", "ld-"))] == [library]


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16"])
def test_it_gives_the_same_bytes_as_another_runtime(context, dtype):
    sketch = Sketch(dtype)
    graph = run_passes(sketch.graph(*(sketch.node("Tanh", sketch.input(*shape)) for shape in [(2, 5, 9, 13), (3, 7)])))
    random = np.random.default_rng(0)
    inputs = {t.name: t.quantise(random.uniform(-3, 3, (2, *t.shape))) for t in graph.select(graph.inputs)}
    nbg = prober(context, "t527").compile(graph).nbg
    probers = (prober(ExecutionContext(Settings(runtime=name)), "t527") for name in ("viplite", "openvx"))
    one, other = (graph.pack(graph.outputs, each.run(graph, nbg, inputs)) for each in probers)
    assert one == other
    assert len(set(one)) > 100


@pytest.mark.parametrize("mode", ["stream", "soak", "bench"])
def test_every_mode_runs(shop, tmp_path, mode):
    project = Folder(shutil.copytree(shop.root, tmp_path / "copy"))
    evidence = json.loads(project.npuseal("run", BUNDLE, mode, "--frames", "10", "--json").stdout)
    assert (evidence["verdict"], evidence["ran_on"]) == ("pass", "simulator")


def test_it_runs_in_python(shop):
    with runtime.open(shop / BUNDLE, "strict", project=DEFAULTS) as npu, runtime.open(shop / BUNDLE, "cpu") as cpu:
        codes = [np.arange(x.size).astype(x.dtype).reshape(x.shape) for x in npu.graph.select(npu.graph.inputs)]
        np.testing.assert_equal(npu(*codes), cpu(*codes))


def test_a_bundle_that_claims_another_runtime_is_refused(shop):
    with pytest.raises(RefusedError, match="needed-libraries"):
        verified(resealed((shop / BUNDLE).read_bytes(), runtime="openvx"))


def test_an_image_with_the_other_generation_is_told_what_to_build(shop, tmp_path):
    library = CROSS.build(["-shared", "a.c"], {"a.c": b"void vip_init(void) {}"}, driver="gcc")
    root = root_with({"libVIPlite.so": library}, tmp_path / "root")
    assert 'abi.viplite = "libVIPlite.so"' in shop.npuseal("publish", BUNDLE, "--image", root, status=1).stderr


def test_a_probe_finds_the_generation_that_a_device_has(project, standin):  # noqa: F811
    (standin.root / "lib64/libNBGlinker.so").unlink()
    standin.folder(project).npuseal("device", "probe", standin.urls["ssh"], "--target", "standin", "--out", "t.toml")
    assert 'viplite = "libVIPlite.so"' in (project / "t.toml").read_text()


if FIRMWARE:

    @pytest.mark.parametrize("target", BOARDS)
    def test_the_vendors_libraries_load_it(shop, tmp_path, target):
        release = BOARDS[target][0]
        root = root_with(real_driver(f"viplite-{release}"), tmp_path / "root")
        shutil.copy(FIRMWARE / f"viplite-{release}/ld-linux-aarch64.so.1", root / "lib")  # they need Debian's glibc
        (root / "lib64").rename(root / "lib/aarch64-linux-gnu")
        loaded = f"loaded: conv: over a virtual kernel, driver VIPLite {release} submits"
        assert loaded in shop.npuseal("publish", f"dist/conv-{target}.tar", "--image", root).stdout
        assert json.loads(shop.npuseal("audit", root, "--json").stdout)["not_checked"] == []
