"""sdk=DIR and abi.tim_vx, with small libraries that have the vtables and symbols of TIM-VX's releases."""

import shutil

import pytest

from bundles import DEFAULTS
from graphs import ERF_MASK, graph_from
from npuseal import Limits, Task
from npuseal.backend.native.headers import headers_for
from npuseal.backend.native.sdk import load_sdk
from npuseal.bundle.libraries import sealed_target
from npuseal.errors import InputError, RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.policy.elf import parse_elf
from npuseal.policy.vtables import vtables_of
from npuseal.project import Project
from npuseal.schema import validate
from npuseal.targets.target import Abi
from sdks import standin_sdk

SIM, WAVE = DEFAULTS.target("sim"), DEFAULTS.target("wave")
OLD = Abi(tim_vx="1.1.57")
SOURCE = """
#include <memory>
#define SPARE(name) virtual void name() {}
extern "C" void vsi_nn_CreateContext(), vxCreateContext();
namespace tim::vx {
struct TensorSpec;
struct ContextImpl { SPARE(a) SPARE(b) virtual void CreateGraph(); };
struct TensorImpl { SPARE(a) SPARE(b) SPARE(c) SPARE(d) SPARE(e) SPARE(f) SPARE(g)
  virtual void CopyDataToTensor(const void*, unsigned); virtual void CopyDataFromTensor(void*); };
struct GraphImpl { SPARE(a) SPARE(b) BEFORE virtual void CreateTensor(const TensorSpec&, const void*); AFTER
  virtual void Compile(); virtual void CompileToBinary(void*, size_t*); virtual void Run(); };
void ContextImpl::CreateGraph() { vsi_nn_CreateContext(); vxCreateContext(); }
void TensorImpl::CopyDataToTensor(const void*, unsigned) {}
void TensorImpl::CopyDataFromTensor(void*) {}
void GraphImpl::CreateTensor(const TensorSpec&, const void*) {}
void GraphImpl::Compile() {}
void GraphImpl::CompileToBinary(void*, size_t*) {}
void GraphImpl::Run() {}
}
template class std::_Sp_counted_base<>;  // exported weakly, as by a real one
extern "C" {
void _ZN3tim2vx7Context6CreateEv() {}
void _ZN3tim2vx18TranslateQuantTypeENS0_9QuantTypeE() {}
void _ZN3tim2vx3ops3ErfC1EPNS0_5GraphE() {}
void _ZN3tim2vx3ops3NBGC1EPNS0_5GraphEPKcmm() {}
void _ZN3tim2vx9Operation9BindInputERKSt10shared_ptrINS0_6TensorEE() {}
void _ZN3tim2vx9Operation10BindOutputERKSt10shared_ptrINS0_6TensorEE() {}
void MORE() {}
}
"""


@pytest.fixture
def tim_vx(context):
    def build(before, after, *flags, more="other", inputs=None):
        """It has so many other methods before and after Graph::CreateTensor."""
        source = SOURCE.replace("MORE", more)
        for name, count in (("BEFORE", before), ("AFTER", after)):
            source = source.replace(name, "".join(f"SPARE({name.lower()}{i})" for i in range(count)))
        inputs = {"a.cc": source.encode(), **(inputs or {})}
        return context.simulator_files.cross.build(["-fPIC", *(flags or ["-shared"]), *inputs], inputs)

    return build


def sdk_of(context, folder, library, abi=None, name="lib/libtim-vx.so"):
    shutil.copytree(context.simulator_files.interface_for(abi or Abi()).include / "tim", folder / "include/tim")
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_bytes(library)
    return folder


@pytest.mark.parametrize("flags", [["-shared"], ["-shared", "-s", "-Wl,-Bsymbolic"]])
def test_vtables_are_read_from_relocations(tim_vx, flags):
    assert vtables_of(parse_elf(tim_vx(1, 3, *flags), "new")) == Abi().vtables
    assert vtables_of(parse_elf(tim_vx(0, 3, *flags), "old")) == OLD.vtables
    assert vtables_of(parse_elf(tim_vx(0, 3, *flags, "-fvisibility=hidden"), "hidden")) is None


@pytest.mark.slow
def test_an_sdk_of_the_older_abi_builds_runs_and_is_judged_by_its_library(project, context, tim_vx):
    sdk_of(context, project / "sdk", tim_vx(0, 3), OLD, "lib/aarch64-linux-gnu/libtim-vx.so")
    assert "0 of 2,886 bytes differ" in project.scons("graph=erf_mask", "sdk=sdk").stdout
    project.npuseal("run", project.bundle(), "qualify")
    project.npuseal("policy", "build/sim/erf_mask/bin/compile")
    for command in (
        *("keygen --out k", "trust add k.pub", "approve dist/erf_mask-sim.tar --key k.key", "image new root"),
        *("publish dist/erf_mask-sim.tar --image root", "audit root", "run erf_mask qualify --image root"),
    ):
        project.npuseal(*command.split())
    members = Project(project.root).verified(project.bundle()).bundle.members
    with pytest.raises(RefusedError, match=r"expected the vtables of TIM-VX 1\.1\.88 .* found .* 1\.1\.57"):
        sealed_target(members, "b.tar", SIM.model_copy(update={"abi": Abi(tim_vx="1.2.22")}))


@pytest.mark.slow
def test_a_target_names_its_release(project):
    project.write("toolchains/targets/old.toml", 'extends = "sim"\nabi.tim_vx = "1.1.57"\n')
    assert "0 of 1,248 bytes differ" in project.scons("graph=mask_estimator", "target=old").stdout
    project.write("toolchains/targets/old.toml", 'extends = "sim"\n')
    assert "indirect-branches" in project.npuseal("verify", "dist/mask_estimator-old.tar", status=1).stderr


ASKS_FOR_A_TYPE = """
#include <unistd.h>
#include "tim/vx/context.h"
#include "tim/vx/tensor.h"
using namespace tim::vx;
static void *slots[8];
static void *object = slots;
static void create_tensor(void *, const TensorSpec &spec) { _exit(int(spec.quantization_.Type())); }
static std::shared_ptr<void> itself() { return {&object, [](void *) {}}; }
namespace tim::vx { int TranslateQuantType(QuantType type) { return int(type) == NUMBER ? 1 : 5; } }
std::shared_ptr<Context> Context::Create() {
  slots[2] = (void *)itself, slots[3] = (void *)create_tensor;
  return std::static_pointer_cast<Context>(itself());
}
"""


@pytest.mark.parametrize("number", [3, 4])
def test_one_runner_gives_fixed_point_the_number_that_its_library_has(context, tmp_path, number):
    graph, root = graph_from(ERF_MASK), shutil.copytree(context.simulator_files.root, tmp_path / "root")
    fixed = {"dtype": "int16", "scales": (), "zero_point": 0, "position": 7}
    graph = graph.replace(tensors=tuple(each.model_copy(update=fixed) for each in graph.tensors))
    bridge = (root / "lib64/libtim-vx.so").rename(root / "lib64/libbridge.so")
    inputs = {"a.cc": ASKS_FOR_A_TYPE.encode(), "sdk": headers_for(Abi())[0]}
    flags = ["-shared", "-fPIC", "-w", "-Isdk", f"-DNUMBER={number}", "a.cc", "-Wl,--no-as-needed", "libbridge.so"]
    inputs["libbridge.so"] = bridge.read_bytes().replace(b"libtim-vx.so", b"libbridge.so")
    (root / "lib64/libtim-vx.so").write_bytes(context.simulator_files.cross.build(flags, inputs))
    files = {"bin/run": context.programs(SIM).runner(graph, b"nbg").binary, "graph.nb": b"nbg"}
    assert context.device(SIM, root).execute(Task(files, ["bin/run", "qualify"], Limits())).status == number


def test_new_headers_over_an_old_library_are_refused(context, tim_vx, tmp_path):
    programs = ExecutionContext(Settings(sdk=sdk_of(context, tmp_path, tim_vx(0, 3)))).programs(SIM)
    with pytest.raises(RefusedError, match=r"headers of TIM-VX 1\.1\.88 .* vtables of .*1\.1\.57"):
        programs.check_vtables()


@pytest.mark.parametrize(
    ("after", "more", "found", "hint"),
    [
        (3, "_ZN3tim2vx11DirectMapOpC2Ev", "found TIM-VX 1.1.50", "runtime=openvx"),
        (2, "other", "found TIM-VX 1.1.37 to 1.1.42", "runtime=openvx"),
        (5, "other", "an unknown release", '"Graph::Run" = 80'),
    ],
)
def test_other_releases_are_refused_with_the_way_forward(tim_vx, after, more, found, hint):
    with pytest.raises(RefusedError, match=found) as caught:
        sealed_target({"lib/libtim-vx.so": tim_vx(0, after, more=more)}, "b.tar", SIM)
    assert hint in caught.value.hint


def test_old_headers_are_refused(context, tmp_path):
    (standin_sdk(context, tmp_path) / "include/tim/vx/types.h").write_text("enum class QuantType { NONE };")
    with pytest.raises(RefusedError, match=r"headers of TIM-VX 1\.1\.50 or older"):
        load_sdk(tmp_path, SIM)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tim_vx": "1.1.42"}, "runtime=openvx"),
        ({"tim_vx": "1.3"}, "expected one of 1.1.57, "),
        ({"tim_vx": "1.2.22", "vtables": OLD.vtables}, "give tim_vx alone"),
        ({"tim_vx": 1.2}, "tim_vx"),
    ],
)
def test_a_target_cannot_name_a_release_that_is_not_built_for(fields, message):
    with pytest.raises(InputError, match=message):
        validate(Abi, fields, "t.toml")


def test_a_forbidden_library_need_not_lie_in_the_sdk(context, tim_vx, tmp_path):
    inputs = {"libCLC.so": context.simulator_files.cross.build(["-shared", "a.cc"], {"a.cc": b""})}
    sdk_of(context, tmp_path, tim_vx(1, 3, "-shared", "-Wl,--no-as-needed", inputs=inputs))
    assert load_sdk(tmp_path, SIM).vtables == Abi().vtables
    with pytest.raises(RefusedError, match=r"it needs libCLC\.so"):
        load_sdk(tmp_path, WAVE)


def test_an_archive_becomes_a_shared_library_that_needs_the_driver(context, tim_vx, tmp_path):
    code = tim_vx(1, 3, "-c")
    archive = b"!<arch>\n" + f"{'a.o/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(code):<10}`\n".encode() + code
    sdk = load_sdk(sdk_of(context, tmp_path, archive, name="lib64/libtim-vx.a"), WAVE)
    assert sdk.vtables == Abi().vtables
    assert parse_elf(sdk.shipped["lib/libtim-vx.so"], "it").needed[:2] == ["libovxlib.so", "libOpenVX.so"]
    (tmp_path / "lib64/libtim-vx.a").write_bytes(archive[:100])
    with pytest.raises(RefusedError, match="cannot be made a shared library"):
        load_sdk(tmp_path, WAVE)
