"""Finds reads of uniform registers that nothing wrote: the mark of ptxas 12.8's fault with wgmma descriptors."""

import re
import subprocess
import tempfile

import triton


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {int(address, 16): line.strip() for address, line in re.findall(r"/\*([0-9a-f]{4,6})\*/\s+(.*?);", text)}


def _effects(address, line):
    """The uniform registers that an instruction writes and reads, and where it can go next."""
    op, _, operands = re.sub(r"^@\S+\s+", "", line).partition(" ")
    written = set()
    if op.startswith(("U", "R2UR", "S2UR", "VOTEU", "REDUX")) and (m := re.match(r"(?:U?P\w+, )?UR(\d+)", operands)):
        written = {int(m[1]) + i for i in range(2 if ".64" in op or "WIDE" in op else 1)}
        operands = operands[m.end() :]
    read = {int(n) for n in re.findall(r"(?<!gdesc\[)UR(\d+)", operands)}
    for n in re.findall(r"gdesc\[UR(\d+)\]", operands):  # A's descriptor, unless A is in registers, and then B's
        read |= set(range(int(n) + 2 * bool(re.match(r"R\d+, R\d+", operands)), int(n) + 4))
    onwards = [int(re.search(r"0x\w+", operands)[0], 16)] if op.startswith("BRA") else []
    if line.startswith("@") or "," in operands or not op.startswith(("BRA", "EXIT")):
        onwards.append(address + 16)
    return written, read, onwards


def unset_reads(program):
    """The instructions of {address: text} that some path reaches with a uniform register of theirs unwritten."""
    effects = {address: _effects(address, line) for address, line in program.items()}
    surely_set, pending = {0: frozenset()}, [0]
    while pending:
        written, _, onwards = effects[address := pending.pop()]
        after = surely_set[address] | written
        for target in set(onwards) & effects.keys():
            if surely_set.get(target) != (merged := surely_set.get(target, after) & after):
                surely_set[target] = merged
                pending.append(target)
    return [program[address] for address, known in sorted(surely_set.items()) if effects[address][1] - known]
