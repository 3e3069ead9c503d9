"""Tiny C programs, really compiled, and what a policy says of them."""

from functools import cache

from bundles import DEFAULTS
from npuseal.backend.native.toolchain import Compiler
from npuseal.policy import Subject, check, parse_policy
from npuseal.policy.elf import parse_elf
from npuseal.tools import Tool

CROSS, NATIVE = Compiler(Tool.GCC_AARCH64), Compiler(Tool.GCC_X86_64)
HARDENED = "-O2 -fPIC -pie -fstack-protector-strong -D_FORTIFY_SOURCE=2 -Wl,-z,relro,-z,now,-z,noexecstack"
PROGRAM = """
#include <stdio.h>
#include <string.h>
int main(int count, char **words) { char name[32]; strcpy(name, words[count - 1]); return puts(name); }
"""


@cache
def compiled(flags="", extra="", compiler=CROSS, source=PROGRAM, library=None):
    """A hardened program, but for these flags. `library` is the name of an empty one for it to need."""
    words = [word for word in HARDENED.split() if word != "-pie" or not {"-static", "-shared"} & {*flags.split()}]
    inputs = {"a.c": (source + extra).encode()}
    if library:
        inputs["needed.so"] = compiled(f"-shared -Wl,-soname,{library}", source="", compiler=compiler)
        words += ["-Wl,--no-as-needed", "needed.so"]
    return compiler.build(["a.c", *words, *flags.split()], inputs, driver="gcc")


def without_section_headers(data):
    return data[:0x28] + bytes(8) + data[0x30:0x3C] + bytes(4) + data[0x40:]


def target(**abi):
    sim = DEFAULTS.target("sim")
    return sim.model_copy(update={"abi": sim.abi.model_copy(update=abi)})


def checked(data, policy="hardening", **against):
    """`policy` is the name of one, or the text of one."""
    rules = parse_policy([("own.toml", policy.encode())]) if "=" in policy else DEFAULTS.policy(policy)
    return check(rules, Subject(parse_elf(data, "a.out"), **against))


def failures(report):
    return {result.rule: result.status for result in report.results if result.failed}


def statuses(report):
    return {result.rule: result.status for result in report.results}


def messages(report):
    return [finding.message for result in report.results for finding in result.findings]
