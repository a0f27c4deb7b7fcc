"""Reads the machine code (SASS) of a compiled kernel: its loops, and faults of the compiler."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

# The guard, the opcode and the operands. For sm_120, notes on scheduling follow, after & or ?.
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^&?;]*)")
# These read the register that they name first.
NO_RESULT = {"ST", "STS", "STG", "STL", "STSM", "LDGSTS", "RED", "REDG", "BAR", "BRA", "WARPSYNC"}
WIDE_PRODUCTS = {"HGMMA", "QGMMA", "IGMMA"}  # sm_90's, which run in the background
MOST_GROUPS = 16  # No wait leaves this many groups of products in flight.


class Instruction(NamedTuple):
    guard: str | None  # the predicate under which it runs
    opcode: str  # with its modifiers, as in LDS.U16
    operands: str
    target: int | None  # of a branch: the index of the instruction that it jumps to

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    @property
    def falls_through(self):
        jumps = self.name == "BRA" and self.operands.startswith("`")
        return bool(self.guard) or not (jumps or self.name == "EXIT")

    @property
    def written(self):
        """The numbers of the registers that it writes."""
        # A few instructions name a predicate that they write before the register.
        skipped = r"(?:U?P\w, )?" if self.name in ("LOP3", "SHFL") else ""
        first = re.match(skipped + r"R(\d+)\b", self.operands)
        if not first or self.name in NO_RESULT:
            return set()
        modifiers, count = set(self.opcode.split(".")), 1
        if self.name.startswith("LD"):
            count = 4 if modifiers & {"4", "128"} else 2 if modifiers & {"2", "64"} else 1
        elif "WIDE" in modifiers or self.opcode == "CS2R":
            count = 2
        return set(range(int(first[1]), int(first[1]) + count))


def run_tool(tool, cubin, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool.path, *options, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.PIPE)


def disassemble(cubin):
    return parse(run_tool(triton.knobs.nvidia.nvdisasm, cubin, "-c", "-ndf"))


def parse(listing):
    found, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L_x_\d+):", line):
            labels[label[1]] = len(found)
        elif instruction := INSTRUCTION.match(line):
            found.append(instruction.groups())

    def target(opcode, operands):
        return labels[re.search(r"\((\S+)\)", operands)[1]] if opcode.startswith("BRA") else None

    return [Instruction(guard, op, rest.strip(), target(op, rest)) for guard, op, rest in found]


def count(code, *names):
    return sum(instruction.name in names for instruction in code)


def loops(code, holding):
    """The innermost of the loops that have an instruction with `holding` in its name."""
    # Past the kernel's end lie waits that were moved out of line. Their jumps back are not loops.
    last_exit = max(at for at, instruction in enumerate(code) if instruction.name == "EXIT")
    end = next(at + 1 for at in range(last_exit, len(code)) if not code[at].falls_through)
    spans = [(i.target, at + 1) for at, i in enumerate(code[:end]) if i.target is not None]
    spans = [(a, b) for a, b in spans if any(holding in i.name for i in code[a:b])]
    return [
        code[start:end]
        for start, end in spans
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in spans)
    ]


def overwritten_operands(code):
    """How many instructions write to a register that a product in flight may yet read.

    Every path is followed, with the operand registers of each group of products that no wait has
    ended. Triton before 3.9 lets a loop's next turn overwrite them (triton-lang/triton#9433).
    """
    found, seen, paths = set(), set(), [(0, (), frozenset())]
    while paths:
        start, groups, open_group = paths.pop()
        for at, instruction in enumerate(code[start:], start):
            if instruction.name in WIDE_PRODUCTS:
                if left := re.match(r"R\d+, R(\d+), gdesc", instruction.operands):
                    open_group |= set(range(int(left[1]), int(left[1]) + 4))
                if "gsb0" in instruction.operands:
                    groups, open_group = (*groups, open_group)[-MOST_GROUPS:], frozenset()
            elif instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.guard:
                pending = int(instruction.operands.split(",")[1], 16)
                groups = groups[-pending:] if pending else ()
            elif (open_group or groups) and instruction.written & open_group.union(*groups):
                found.add(at)
            if instruction.target is not None:
                path = instruction.target, groups, open_group
                if path not in seen:
                    seen.add(path)
                    paths.append(path)
            if not instruction.falls_through:
                break
    return len(found)
