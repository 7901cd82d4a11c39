"""Reads the machine code of the inner loops, which a compiler can spoil in silence."""

import os
import platform
import re
import shutil
import subprocess
from collections import defaultdict
from typing import NamedTuple

import pytest

from sparseengine._backends import native

KERNELS = "multiply_rows", "multiply_columns", "multiply_nonzero_rows", "multiply_nonzero_columns"
PRODUCT = re.compile(r"(?:\{vex\} )?(vfmadd\d+ps|vpdpbusd|vpmaddubsw|vdpbf16ps) .*%([yz]mm)")
# A sum that is written out, or an operand that waits on the stack.
SPILL = re.compile(r"%[xyz]mm\d+,[^%]*\(|\(%rsp\).*%[yz]mm")


class Loop(NamedTuple):
    kernel: str
    instructions: list[str]

    def products(self):
        return [found.groups() for found in map(PRODUCT.match, self.instructions) if found]

    def is_spoilt(self):
        """Beside each product, an integer loop needs two instructions and any loop one load."""
        is_long = len(self.instructions) > 4 * len(self.products()) + 24
        return is_long or any(map(SPILL.search, self.instructions))


def inner_loops(listing):
    """Those without a branch inside that multiply wide vectors."""
    functions, name = defaultdict(list), ""
    for line in listing.splitlines():
        if heading := re.match(r"[0-9a-f]+ <(.*)>:", line):
            name = heading[1]
        elif code := re.match(r" *([0-9a-f]+):\t(.*)", line):
            functions[name].append((int(code[1], 16), code[2]))
    for name, code in functions.items():
        kernel = next((kernel for kernel in KERNELS if f"::{kernel}" in name), None)
        since_branch = []
        for address, instruction in code if kernel else ():
            since_branch.append((address, instruction))
            if jump := re.match(r"j\w+ +([0-9a-f]+)", instruction):
                target = int(jump[1], 16)
                loop = Loop(kernel, [text for at, text in since_branch if at >= target])
                if since_branch[0][0] <= target and loop.products():
                    yield loop
                since_branch = []


@pytest.mark.parametrize(
    ("extra", "is_spoilt"),
    [
        (["vbroadcastss (%rax,%rcx,4),%ymm1"], False),
        (["vmovaps %ymm3,-0x40(%rbp)"], True),
        (["vmovaps 0x20(%rsp),%ymm2"], True),
        (["vmovaps %ymm4,%ymm2"] * 30, True),
    ],
)
def test_a_spoilt_loop_is_recognised(extra, is_spoilt):
    code = ["vmovaps %ymm0,(%rsp)", "vfmadd231ps (%rdx),%ymm1,%ymm3", *extra, "jne 1 <f+0x1>"]
    lines = ["0 <se::multiply_rows>:", *(f" {at:x}:\t{text}" for at, text in enumerate(code))]
    assert [loop.is_spoilt() for loop in inner_loops("\n".join(lines))] == [is_spoilt]


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("objdump"),
    reason="reads x86 code with objdump",
)
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizers add code to every loop")
def test_inner_loops_keep_their_sums_in_registers():
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", native.host.__file__]
    loops = list(inner_loops(subprocess.check_output(command, text=True)))
    found = {(loop.kernel, loop.products()[0][1]) for loop in loops}
    assert found == {(kernel, width) for kernel in KERNELS for width in ("ymm", "zmm")}
    spoilt = ["\n".join([loop.kernel, *loop.instructions]) for loop in loops if loop.is_spoilt()]
    assert not spoilt, f"{len(spoilt)} of {len(loops)} loops, such as in {spoilt[0]}"
