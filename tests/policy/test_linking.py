"""Each rule about how a binary was built and linked: one that fails it, and a twin that passes."""

import pytest

from binaries import CROSS, NATIVE, checked, compiled, failures, messages, statuses, target, without_section_headers
from bundles import DEFAULTS
from npuseal.frontends.yaml.load import load_graph
from npuseal.policy.elf import parse_elf

UNCHECKED = "-U_FORTIFY_SOURCE"
BREACHES = [
    ("pie", "-no-pie", ""),
    ("nx", "-Wl,-z,execstack", ""),
    ("relro", "-Wl,-z,norelro", ""),
    ("relro", "-Wl,-z,lazy", ""),
    ("stack-protector", "-fno-stack-protector", ""),
    ("fortify", UNCHECKED, ""),
    ("no-rpath", "-Wl,-rpath,/opt/lib,--disable-new-dtags", ""),
    ("no-rpath", "-Wl,-rpath,/opt/lib,--enable-new-dtags", ""),
    ("no-writable-code", "", r'__asm__(".pushsection .patch,\"awx\"; .quad 0; .popsection");'),
    ("no-text-relocations", "-Wl,-z,notext", '__asm__(".pushsection .rodata; .balign 8; .quad main; .popsection");'),
]
CALL = "void {0}(void); void use(void) {{ {0}(); }}"


def library_calling(name):
    return compiled("-shared -fno-builtin", source=CALL.format(name))


@pytest.mark.parametrize("compiler", [CROSS, NATIVE], ids=["aarch64", "x86-64"])
@pytest.mark.parametrize(("rule", "flags", "extra"), BREACHES)
def test_one_weakness_fails_one_rule(rule, flags, extra, compiler):
    weak = compiled(flags, extra, compiler)
    assert failures(checked(weak)) == {rule: "fail"}
    assert failures(checked(without_section_headers(weak))) == {rule: "fail"}
    assert statuses(checked(compiled(compiler=compiler)))[rule] == "pass"


@pytest.mark.parametrize("flags", ["", "-s", "-shared", "-Os", "-O3", "-fno-plt", "-Wl,--hash-style=sysv"])
def test_hardened_binaries_of_every_kind_pass(flags):
    for data in (compiled(flags), without_section_headers(compiled(flags))):
        report = checked(data, target=target())
        assert report.verdict == "pass"
        assert [rule for rule, status in statuses(report).items() if status != "pass"] == ["branch-protection"]


def test_fortify_does_nothing_without_optimisation():
    assert failures(checked(compiled("-O0"))) == {"fortify": "fail"}


def test_the_stack_protector_is_not_fortify():
    data = compiled(UNCHECKED)
    assert "__stack_chk_fail" in {symbol.name for symbol in parse_elf(data, "a.out").imports}
    assert messages(checked(data)) == ["it calls only the unchecked forms of strcpy"]


def test_fortify_does_not_apply_with_nothing_to_fortify():
    assert statuses(checked(library_calling("getpid")))["fortify"] == "not-applicable"


@pytest.mark.parametrize("flags", ["", "-O0", "-shared"])
def test_a_file_with_no_buffer_needs_no_canary(flags):
    source = "int puts(const char *); int main(int count, char **words) { return puts(words[count - 1]) + 1; }"
    report = checked(compiled(flags, source=source))
    assert (report.verdict, statuses(report)["stack-protector"]) == ("pass", "not-applicable")


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O2 -fomit-frame-pointer"])
@pytest.mark.parametrize("body", ["volatile char b[9]; b[n] = 1; return b[0];", "char b[n]; return g(b);", "g(&n);"])
def test_any_buffer_on_the_stack_needs_a_canary(body, flags):
    data = compiled(f"-shared -fno-stack-protector {flags}", source=f"int g(void *); int f(long n) {{ {body} }}")
    assert statuses(checked(data))["stack-protector"] == "fail"


def test_the_fortify_flags_are_asked_for_only_when_they_are_surely_missing():
    def fix(flags, call):
        source = f"#include <stdio.h>\n#include <string.h>\nvoid f(char *a, char *b, int n) {{ {call}; }}"
        return next(r.fix for r in checked(compiled(f"-shared {flags}", source=source)).results if r.rule == "fortify")

    assert "-D_FORTIFY_SOURCE=2" in fix(UNCHECKED, 'printf("%d", n)')
    assert "found nothing to protect" in fix("", "memcpy(a, b, n)")
    assert "-D_FORTIFY_SOURCE" not in fix("", "memcpy(a, b, n)")


@pytest.mark.parametrize(
    ("path", "for_a_graph", "verdict"),
    [("$ORIGIN/../lib", True, "pass"), ("$ORIGIN/../lib", False, "fail"), ("$ORIGIN:/tmp", True, "fail")],
)
def test_only_a_graphs_binary_may_have_a_run_path_and_only_to_its_bundle(path, for_a_graph, verdict):
    graph = load_graph(DEFAULTS, "erf_mask") if for_a_graph else None
    assert checked(compiled(f"-Wl,-rpath,{path}"), graph=graph).verdict == verdict


def test_a_static_program_says_what_cannot_be_decided():
    report = checked(compiled("-static"))
    undecided = dict.fromkeys(["relro", "stack-protector", "fortify"], "undecided")
    assert failures(report) == {"pie": "fail", **undecided}
    assert sum("linked statically" in message for message in messages(report)) == 3
    assert checked(compiled("-static"), "no-npu").verdict == "undecided"


def test_machine():
    report = checked(compiled(compiler=NATIVE), target=target())
    assert (failures(report), messages(report)) == ({"machine": "fail"}, ["expected AArch64, found x86-64"])


@pytest.mark.parametrize(("flag", "found"), [("-mbig-endian", "big-endian AArch64"), ("-mabi=ilp32", "32-bit AArch64")])
def test_machine_refuses_the_other_kinds_of_aarch64(flag, found):
    report = checked(compiled(f"-shared -nostdlib {flag}", source="int a;"), "rules.machine = {}", target=target())
    assert messages(report) == [f"expected AArch64, found {found}"]


def test_symbols_above_the_ceiling_are_listed():
    data = compiled(compiler=NATIVE)
    policy = "rules.symbol-versions = {}"
    assert checked(data, policy, target=target(symbol_versions={"GLIBC": "2.17"})).verdict == "pass"
    assert messages(checked(data, policy, target=target(symbol_versions={"GLIBC": "2.3"}))) == [
        "GLIBC_2.3.4 is above GLIBC_2.3: __strcpy_chk",
        "GLIBC_2.4 is above GLIBC_2.3: __stack_chk_fail",
    ]
    assert failures(checked(compiled(), target=target(symbol_versions={"GLIBC": "2.9"}))) == {"symbol-versions": "fail"}


@pytest.mark.parametrize(("version", "verdict"), [("4.7.0", "pass"), ("4.7.1", "fail"), ("PRIVATE", "fail")])
def test_how_versions_compare(version, verdict):
    inputs = {"a.c": b"void f(void) {}", "map": f"OWN_{version} {{ f; }};".encode()}
    library = CROSS.build(["-shared", "a.c", "-Wl,--version-script,map"], inputs, driver="gcc")
    data = CROSS.build(["-shared", "a.c", "f.so"], {"a.c": CALL.format("f").encode(), "f.so": library}, driver="gcc")
    assert checked(data, "rules.symbol-versions = {}", target=target(symbol_versions={"OWN": "4.7"})).verdict == verdict


@pytest.mark.parametrize(
    ("kind", "missing"), [("none", ["BTI", "PAC"]), ("bti", ["PAC"]), ("pac-ret", ["BTI"]), ("standard", [])]
)
def test_branch_protection(kind, missing):
    data = compiled(f"-shared -nostartfiles -mbranch-protection={kind}")
    report = checked(data, target=target(branch_protection=("bti", "pac")))
    assert messages(report) == [f"the target asks for {each}, and it was built without" for each in missing]


def test_unmarked_start_up_files_cost_bti_but_not_pac():
    report = checked(compiled("-mbranch-protection=standard"), target=target(branch_protection=("bti", "pac")))
    assert messages(report) == ["the target asks for BTI, and it was built without"]


def test_needed_libraries():
    policy = 'rules.needed-libraries.allowed = ["libc.so.6", "*ld-linux-aarch64.so.1"]'
    assert checked(compiled(), policy).verdict == "pass"
    for data, name in [
        (compiled(library="libz.so.1"), "libz.so.1"),
        (compiled("-Wl,--dynamic-linker,/opt/ld.so"), "/opt/ld.so"),
        (compiled("-shared -Wl,--filter,libf.so"), "libf.so"),
        (compiled("-shared -Wl,--auxiliary,libf.so"), "libf.so"),
        (compiled("-Wl,--audit,libf.so"), "libf.so"),
    ]:
        assert messages(checked(data, policy)) == [f"it needs {name}, which is not allowed"]


def test_allowed_imports():
    policy = 'rules.allowed-imports.allowed = ["_*", "getpid"]'
    assert checked(library_calling("getpid"), policy).verdict == "pass"
    assert messages(checked(library_calling("ioctl"), policy)) == ["it imports ioctl, which is not allowed"]


def test_no_npu_passes_an_ordinary_library():
    assert set(statuses(checked(compiled("-shared", library="libz.so.1"), "no-npu")).values()) == {"pass"}


@pytest.mark.parametrize("name", ["libtim-vx.so", "/opt/npu/libOpenVX.so.1", "libnpuseal_erf_mask.so"])
def test_no_npu_by_needed_library_alone(name):
    assert failures(checked(compiled("-shared", library=name), "no-npu")) == {"forbidden-libraries": "fail"}


@pytest.mark.parametrize("name", ["vxCreateContext", "_ZN3tim2vx7Context6CreateEv", "vsi_nn_RunGraph", "npuseal_a_run"])
def test_no_npu_by_import_alone(name):
    report = checked(library_calling(name), "no-npu")
    assert (failures(report), messages(report)) == ({"forbidden-imports": "fail"}, [f"it imports {name}"])


def test_no_npu_by_export_and_undecided_by_dlopen():
    assert messages(checked(compiled("-shared", "void vip_init(void) {}"), "no-npu")) == ["it exports vip_init"]
    assert failures(checked(library_calling("dlopen"), "no-npu")) == {"forbidden-imports": "undecided"}


def test_a_forbidden_string_is_found_at_its_address():
    data = compiled(extra='const char device[] = "/dev/galcore";')
    report = checked(data, "no-npu")
    assert failures(report) == {"forbidden-strings": "fail"}
    (finding,) = [finding for result in report.results for finding in result.findings]
    assert parse_elf(data, "a.out").read_only(finding.address, 12) == b"/dev/galcore"
    assert checked(compiled(extra='const char device[] = "/dev/null";'), "no-npu").verdict == "pass"
