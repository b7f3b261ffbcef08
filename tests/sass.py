"""Reads machine code for ptxas 12.8's fault: a wgmma descriptor built from a register that is unset, or only stale.

A descriptor's high word holds strides and a swizzle, so it is made of constants alone. Its low word is an address in
shared memory, so it owes nothing to a kernel's arguments. This follows where each uniform register's value came from.
"""

import re
import subprocess
import tempfile

import triton

_ORIGINS = {"ULDC": "argument", "S2UR": "address", "R2UR": "vector", "REDUX": "vector", "VOTEU": "vector"}
_UNSET = frozenset({"unset"})


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def stack_bytes(cubin):
    """Each thread's, which hold the registers that were spilled."""
    return int(re.search(r"STACK:(\d+)", dump(cubin, "-res-usage"))[1])


def disassemble(cubin):
    text = dump(cubin, "-sass")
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


def _after(address, line, state):
    """Where each uniform register's value may come from after this instruction, given the same before it."""
    written, read, _ = _effects(address, line)
    op = re.sub(r"^@\S+\s+", "", line).split()[0]
    after = dict(state)
    for i, register in enumerate(sorted(written)):
        origin = _ORIGINS.get(op.split(".")[0])
        sources = (state.get(n + i * (".64" in op), _UNSET) for n in read)
        after[register] = frozenset({origin}) if origin else frozenset().union(*sources)
        if line.startswith("@"):
            after[register] |= state.get(register, frozenset()) - _UNSET
    return after


def wrong_descriptors(program):
    """The products among the instructions {address: text} that some path reaches with such a descriptor."""
    states, pending = {0: {}}, [0]
    while pending:
        after = _after(address := pending.pop(), program[address], states[address])
        for target in set(_effects(address, program[address])[2]) & program.keys():
            before = states.get(target, after)
            merged = {n: before.get(n, _UNSET) | after.get(n, _UNSET) for n in before.keys() | after.keys()}
            if states.get(target) != merged:
                states[target] = merged
                pending.append(target)

    def is_wrong(address):
        words = _effects(address, program[address])[1]  # Even registers hold low words.
        return any(states[address].get(n, _UNSET) - ({"vector"} if n % 2 else {"vector", "address"}) for n in words)

    return [program[address] for address in sorted(states) if "gdesc[" in program[address] and is_wrong(address)]
