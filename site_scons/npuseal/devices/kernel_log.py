"""What a device's kernel log says of its NPU driver: the version, and the lines that tell of harm."""

import re

VERSION = re.compile(r"\d+\.\d+\.\d+(?:\.p?\d+)*")  # NXP's have a patch level: 6.4.11.p2.745085

# These keep their case, so `debug:`, `ramoops` and `panic=5` on the command line are no alerts.
KERNEL_FAULT = (
    r"\bOops\b|Kernel panic|\bBUG:|kernel BUG at|\bWARNING:|Call [Tt]race|Internal error:|SError Interrupt"
    r"|Unable to handle kernel|Unhandled (context )?fault|blocked for more than|detected stall"
    r"|Out of memory|invoked oom-killer|page allocation failure"
)
# galcore prints most of these without its own name. A GPU's driver may print them too.
DRIVER_FAULT = (
    r"AXI BUS ERROR|INTR_ACKNOWLEDGE ERROR|(MMU STATUS|MMU ERROR|[GN]PU STATE) DUMP|MMU exception"
    r"|MMU\d+: (\w+ not present|.*violation|out of bound|exception address|unknown state)"
    r"|DMA appears to be stuck|Stop driver to keep scene|workaround verify failed|global state error"
    r"|\[galcore\]: BUG ON|Feature database is not found|[GN]PU is not present"
)
# A word before `=` names a setting, as in `galcore.recovery=0`.
TROUBLE = r"hang|hung|fault|error|fail(ed|ure)?|time(d )?out|recovery|reset|exception"
# NXP's driver says this at every start, on chips that have no such core.
HARMLESS = re.compile(r"clk_get .*failed, disable")


def alerts(log: str, module: str) -> list[str]:
    named = rf"(?i:({re.escape(module)}|(?<![\w.])[gn]pu\b).*\b({TROUBLE})\b(?! *=))"
    alarming = re.compile(f"{KERNEL_FAULT}|{DRIVER_FAULT}|{named}")
    lines = (line[:1024].strip() for line in log.split("\n"))
    return [line for line in lines if alarming.search(line) and not HARMLESS.search(line)]


def announced_version(log: str, module: str) -> str | None:
    """That of the driver which was loaded last."""
    versions: list[str] = re.findall(rf"(?i){re.escape(module)} version ({VERSION.pattern})", log)
    return versions[-1] if versions else None
