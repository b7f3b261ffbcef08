"""What was released keeps working: a later release may add to its surface, and nothing else."""

import json

import pytest
import surface
from helpers import ROOT

RELEASED = json.loads((ROOT / "tests/data/released_0.1.0.json").read_text())


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_names_keep_their_arguments_in_order(package):
    now = dict(surface.names())
    for name, before in RELEASED["names"].items():
        if name.startswith(package):
            assert name in now
            for i, (argument, kind, default) in enumerate(before or ()):
                place = i if kind.startswith("POSITIONAL") else [x[0] for x in now[name]].index(argument)
                assert now[name][place][:2] == [argument, kind], name
                assert default in (None, now[name][place][2]), (name, argument)
            added = [x for x in now[name] or () if x[0] not in [old[0] for old in before]]
            assert [x for x in added if x[2] is None and not x[1].startswith("VAR")] == [], name


def test_commands_keep_their_flags():
    now = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert {flag: now[command].get(flag) for flag in flags} == flags, command


def test_suites_keep_their_cases():
    now = surface.cases()
    for op, suites in RELEASED["cases"].items():
        for suite, names in suites.items():
            assert set(names) - set(now[op][suite]) == set(), (op, suite)
