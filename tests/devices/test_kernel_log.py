"""Lines as galcore and the kernel print them."""

import pytest

from npuseal.devices.kernel_log import alerts, announced_version

HARM = """\
[galcore]: GPU[0] hang, automatic recovery.
[galcore]: Stop driver to keep scene.
[galcore]: Hardware not reset successfully, give up
[Galcore]: Parity check error!
galcore platform st: reset timeout
AXI BUS ERROR
***   MMU STATUS DUMP   ***
MMU0: page not present
MMU1: write violation
MMU0: exception address = 0x00A31000
DMA appears to be stuck at this address:
Internal error: Oops: 96000004 [#1] PREEMPT SMP
WARNING: CPU: 2 PID: 311 at mm/page_alloc.c:5
INFO: task run:311 blocked for more than 120 seconds.
Out of memory: Killed process 311 (run)"""
QUIET = """\
Galcore version 6.4.3.p2.336687
Galcore version 6.4.11.p2.745085
galcore: clk_get vg clock failed, disable vg!
galcore: loading out-of-tree module taints kernel.
[galcore]: Warning: chipRevision mismatch, database chipRevision=0x9001 register read chipRevision=0x9002
galcore: clock changed to the default
input: gpio-keys state changed
usb 1-1: debug: resumed
pstore: Registered ramoops as persistent store backend
Kernel command line: galcore.recovery=0 oops=panic panic=5
panfrost ffe40000.gpu: error -ENODEV: no regulator"""


@pytest.mark.parametrize("line", HARM.splitlines())
def test_harm_is_an_alert(line):
    assert alerts(f"{QUIET}\n[    9.1]   {line}\n", "galcore") == [f"[    9.1]   {line}"]


def test_the_version_is_the_last_one_announced():
    assert (announced_version(QUIET, "galcore"), announced_version(HARM, "galcore")) == ("6.4.11.p2.745085", None)
