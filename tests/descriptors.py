"""Finds wgmma descriptors that ptxas built from the wrong uniform register, whether that is unset or only stale.

A descriptor's high word holds strides and a swizzle, so it is made of constants alone. Its low word is an address in
shared memory, so it owes nothing to a kernel's arguments. This follows where each uniform register's value came from.
"""

import re

import sass

_ORIGINS = {"ULDC": "argument", "S2UR": "address", "R2UR": "vector", "REDUX": "vector", "VOTEU": "vector"}
_UNSET = frozenset({"unset"})


def _after(address, line, state):
    written, read, _ = sass._effects(address, line)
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
        for target in set(sass._effects(address, program[address])[2]) & program.keys():
            before = states.get(target, after)
            merged = {n: before.get(n, _UNSET) | after.get(n, _UNSET) for n in before.keys() | after.keys()}
            if states.get(target) != merged:
                states[target] = merged
                pending.append(target)

    def is_wrong(address):
        words = sass._effects(address, program[address])[1]  # Even registers hold low words.
        return any(states[address].get(n, _UNSET) - ({"vector"} if n % 2 else {"vector", "address"}) for n in words)

    return [program[address] for address in sorted(states) if "gdesc[" in program[address] and is_wrong(address)]
