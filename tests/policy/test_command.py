"""`npuseal policy`: its output, policy files, waivers, and the search of C++ source."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from binaries import compiled
from npuseal.bundle.seal import open_bundle
from npuseal.cli import commands
from npuseal.policy import Policy, Report, Subject, check
from npuseal.policy.cpp import mentions
from npuseal.policy.document import Waiver
from npuseal.policy.elf import parse_elf
from npuseal.policy.report import Finding, UndecidedError
from npuseal.policy.rules.hardening import Pie
from projects import Folder

WAIVER = '[[waivers]]\nrule = "{}"\nreason = "{}"\nonly = "{}"\n'


@pytest.fixture
def policy(project, monkeypatch):
    """Runs the command in a project that has a hardened program, `good`, and a weak one, `weak`."""
    monkeypatch.chdir(project.root)
    project.write("good", compiled())
    project.write("weak", compiled("-no-pie"))

    def run(*arguments, status):
        result = CliRunner().invoke(commands, ["policy", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def results(output):
    return {result.rule: result for result in Report.model_validate_json(output.stdout).results}


def test_the_table_gives_evidence_and_a_fix(policy):
    assert policy("good", status=0).stdout.endswith("Verdict: pass\n")
    lines = [" ".join(line.split()) for line in policy("weak", status=1).stdout.splitlines()]
    entry = parse_elf(compiled("-no-pie"), "weak").entry
    assert lines[:4] == [
        "weak (AArch64): policy hardening",
        f"pie fail it is linked at a fixed address (at {entry:#x})",
        "Fix: Compile with -fPIE and link with -pie.",
        "nx pass",
    ]
    assert lines[-1] == "Verdict: fail"


def test_json_and_sarif_tell_the_same(policy):
    report = results(policy("weak", "--json", status=1))
    sarif = json.loads(policy("weak", "--sarif", status=1).stdout)
    (run,) = sarif["runs"]
    assert sarif["version"] == "2.1.0"
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == list(report)
    (error,) = [result for result in run["results"] if result["level"] == "error"]
    assert (error["ruleId"], error["kind"]) == ("pie", "fail")
    assert error["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "weak"},
        "address": {"absoluteAddress": report["pie"].findings[0].address},
    }


def test_a_built_program_is_checked_against_its_build(built):
    output = built.npuseal("policy", "build/sim/erf_mask/bin/compile").stdout
    assert "policy compile, graph erf_mask, target sim" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing"),
        (["SConstruct"], "expected an ELF file"),
        (["good", "--json", "--sarif"], "exclude each other"),
        (["good", "--policy", "hardenning"], "Did you mean hardening?"),
        (["good", "--target", "nowhere"], "unknown target"),
        (["good", "--source", "SConstruct"], "has no `source` rule"),
    ],
)
def test_wrong_usage_exits_with_2(policy, arguments, message):
    assert message in policy(*arguments, status=2).stderr


def test_an_error_is_json_too(policy):
    assert json.loads(policy("SConstruct", "--json", status=2).stdout)["verdict"] == "error"


def test_a_policy_that_checks_nothing_does_not_pass(policy, project):
    project.write("own.toml", "rules.machine = {}")
    assert "Verdict: undecided" in policy("good", "--policy", "own.toml", status=1).stdout


@pytest.mark.parametrize(("key", "found"), [("forbidden", ["secret"]), ("add.forbidden", ["/dev/galcore", "secret"])])
def test_a_value_replaces_the_inherited_one_and_add_lengthens_it(policy, project, key, found):
    project.write("a.out", compiled(extra='const char a[] = "/dev/galcore", b[] = "secret";'))
    project.write("policy/own.toml", f'extends = "no-npu"\nrules.forbidden-strings.{key} = ["secret"]')
    report = results(policy("a.out", "--policy", "own", "--json", status=1))
    assert [each.message for each in report["forbidden-strings"].findings] == [
        f"it holds the text {t!r}" for t in found
    ]
    assert report["forbidden-imports"].status == "pass"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "own.toml"', "extending itself"),
        ('extends = "other.toml"', "extending itself"),
        ('extends = "nothing"', "own.toml: extends: unknown policy 'nothing'"),
        ("rules.rello = {}", "Did you mean relro?"),
        ("rules.pie.level = 2", "level"),
        ('rules.fortify.add.functions = "gets"', "expected lists"),
        ("format = 1", "it has no rules"),
        ("rules = [", "own.toml"),
        ('extends = "hardening"\n[[waivers]]\nrule = "pie"', "reason"),
        ('extends = "hardening"\n' + WAIVER.format("pie", " ", ""), "reason"),
        ('extends = "hardening"\n' + WAIVER.format("source", "why not", ""), "unknown rule 'source'"),
    ],
)
def test_a_bad_policy_file_is_explained(policy, project, text, message):
    project.write("own.toml", text)
    project.write("other.toml", 'extends = "own.toml"')
    assert message in policy("good", "--policy", "own.toml", status=2).stderr


def test_a_waiver_shows_its_reason(policy, project):
    project.write("own.toml", 'extends = "hardening"\n' + WAIVER.format("pie", "The boot loader needs it", ""))
    assert "The boot loader needs it" in policy("weak", "--policy", "own.toml", status=0).stdout
    first = json.loads(policy("weak", "--policy", "own.toml", "--sarif", status=0).stdout)["runs"][0]["results"][0]
    assert first["suppressions"] == [{"kind": "external", "justification": "The boot loader needs it"}]


def test_only_narrows_a_waiver(policy, project):
    rules = 'rules.forbidden-imports.forbidden = ["puts", "__strcpy_chk"]\n'
    project.write("own.toml", rules + WAIVER.format("forbidden-imports", "It prints", "puts"))
    (result,) = results(policy("good", "--policy", "own.toml", "--json", status=1)).values()
    assert [finding.message for finding in result.findings] == ["it imports __strcpy_chk"]


def test_waiving_a_doubt_does_not_hide_a_breach():
    class Both(Pie):
        def check(self, subject):
            yield Finding(message="a breach")
            raise UndecidedError("a doubt")

    def verdict(only):
        rules = Policy("own", (Both(),), (Waiver(rule="pie", reason="Known", only=only),))
        return check(rules, Subject(parse_elf(compiled(), "a.out"))).verdict

    assert [verdict("doubt"), verdict("breach"), verdict("")] == ["fail", "undecided", "pass"]


def test_a_waiver_is_sealed_and_does_not_bind_a_verifier(project, tmp_path):
    strict = 'extends = "compile"\nrules.forbidden-strings.add.forbidden = ["--describe"]\n'
    project.write("policy/compile.toml", strict + WAIVER.format("forbidden-strings", "It only prints", "--describe"))
    project.scons("graph=erf_mask")
    sealed = open_bundle(project.bundle().read_bytes(), "b.tar").record(Report, "policy/compile.json")
    waived = [(result.rule, result.note) for result in sealed.results if result.status == "waived"]
    assert waived == [("forbidden-strings", "It only prints")]
    assert "waived: forbidden-strings (It only prints)" in project.npuseal("verify", project.bundle()).stdout
    verifier = Folder.create(tmp_path / "verifier")
    verifier.write("policy/compile.toml", strict)
    assert "forbidden-strings (fail)" in verifier.npuseal("verify", project.bundle(), status=1).stderr


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("\nioctl /* why */ (3, 0);", [("it calls ioctl", 2)]),
        ("(::ioctl)(3, 0);", [("it calls ioctl", 1)]),
        ("graph->Run();", [("it calls Run", 1)]),
        ("io\\\nctl(3);\nfork();", [("it calls ioctl", 1), ("it calls fork", 3)]),
        ("char quote = '\"'; int n = 1'000; fork();", [("it calls fork", 1)]),
        ('"/d" // split\n "ev/x"', [("it has the literal '/dev/x'", 1)]),
        ('R"x(/dev/)")x";', [("""it has the literal '/dev/)"'""", 1)]),
        (r'"\057d\x65v\x002f";', [("it has the literal '/dev/'", 1)]),
        (r'u8"\u002fdev/" /* never closed', [("it has the literal '/dev/'", 1)]),
        ('// ioctl(3) "/dev/"\n/* fork()\n "libCLC" */', []),
        ("// continued \\\r\nfork();", []),
        ('puts("fork()"); my_ioctl(3); graph->CompileToBinary(0, &size);', []),
    ],
)
def test_source_is_searched(policy, project, source, found):
    project.write("a.cc", source)
    result = results(policy("good", "--policy", "compile", "--source", "a.cc", "--json", status=1))["source"]
    assert [(finding.message, finding.line) for finding in result.findings] == found
    assert result.status == ("fail" if found else "pass")


TEXT = st.text("ab/*\"'\\() R\n", max_size=8)
GAPS = st.sampled_from([" ", "\n", '/* f("x") \n */', '// g("\n', "\\\n", "// h() \\\n i()\n"])
SPELLINGS = st.sampled_from(
    [
        json.dumps,
        lambda text: '"' + "".join(f"\\{ord(each):03o}" for each in text) + '"',
        lambda text: 'L"' + "".join(f"\\x{ord(each):x}" for each in text) + '"',
        lambda text: json.dumps(text) if "\\" in text else f'R"end({text})end"',
    ]
)


@given(st.lists(st.tuples(st.sampled_from(["f", "R", "u8", "_x1"]), GAPS, st.lists(st.tuples(TEXT, SPELLINGS, GAPS)))))
def test_the_lexer_finds_what_was_written_however_it_is_spelled(calls):
    source, expected = "", []
    for name, gap, parts in calls:
        expected.append(("call", name, source.count("\n") + 1))
        source += f"{name}{gap}("
        if parts:
            expected.append(("literal", "".join(part[0] for part in parts), source.count("\n") + 1))
        source += "".join(spell(text) + after for text, spell, after in parts) + ");"
    assert list(mentions(source)) == expected


@given(st.text("aR8ux0/*\"'\\() \r\n"))
def test_the_lexer_takes_any_text(source):
    assert all(1 <= mention.line <= source.count("\n") + 1 for mention in mentions(source))
