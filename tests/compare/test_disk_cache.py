"""Compiled references on disk: a later process loads them, and nothing stale or foreign comes from there."""

import functools
import importlib
import os
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import python
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jax_ref
from compare.budget import cache_files, disk_cache, source_stamp
from compare.budget.reference import name_of
from compare.errors import BadInput
from compare.harness import environment


@pytest.fixture
def folder(empty_cache):
    return empty_cache


def run(gain, *key, x=None):
    """As in a new process. Returns the result's first element, and whether the function was traced."""
    traces = []

    def function(x):
        traces.append(x)
        return {"y": gain * jnp.exp(x - 1)}

    return float(disk_cache.jit(function, *key)(jnp.ones(3) if x is None else x)["y"][0]), bool(traces)


def test_a_later_run_neither_traces_nor_compiles(folder):
    assert [run(2, "f"), run(2, "f")] == [(2, True), (2, False)]


def test_another_key_shape_dtype_or_setting_is_another_entry(folder):
    run(2, "f")
    assert run(3, "g") == (3, True)
    assert run(4, "f", x=jnp.ones(4)) == (4, True)
    assert run(5, "f", x=jnp.ones(3, jnp.float16)) == (5, True)
    with jax.default_matmul_precision("highest"):
        assert run(6, "f") == (6, True)


def test_an_edit_of_the_source_is_traced_anew_and_compiled_only_if_the_program_differs(folder, monkeypatch):
    run(2, "f")
    monkeypatch.setattr(disk_cache, "imported_source", lambda: "a reference was edited")
    assert run(3, "f") == (3, True)
    monkeypatch.setattr(disk_cache, "imported_source", lambda: "a comment was edited")
    monkeypatch.setattr(disk_cache, "_compile", None)
    assert run(3, "f") == (3, True)


def test_what_jax_has_cached_itself_is_stored_whole(folder, monkeypatch):
    for place in ("first", "second", "second"):
        monkeypatch.setenv(cache_files.FOLDER, str(folder / place))
        assert run(2, "f")[0] == 2


def test_a_damaged_or_unwritable_folder_only_costs_time(folder, monkeypatch):
    run(2, "f")
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert [run(2, "f"), run(2, "f")] == [(2, True), (2, False)]
    monkeypatch.setenv(cache_files.FOLDER, str(next(folder.iterdir()) / "below a file"))
    assert [run(2, "f"), run(2, "f")] == [(2, True), (2, True)]


def test_a_users_reference_is_never_kept_even_under_the_name_of_ours(folder):
    mine = functools.wraps(jax_ref.solve_tril)(lambda A: A)
    assert name_of(jax_ref.solve_tril) and not name_of(jax_ref.solve_tril, mine)
    assert [run(2, name_of(mine)), run(3, name_of(mine))] == [(2, True), (3, True)]
    assert not list(folder.iterdir())


def flip(file, bit):
    content = bytearray(file.read_bytes())
    content[bit // 8 % len(content)] ^= 1 << bit % 8
    file.write_bytes(content)


def entries(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file() and file.stat().st_size)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 10_000))
def test_any_flipped_bit_is_a_miss_and_the_entry_is_made_again(folder, bit):
    assert disk_cache.value(lambda: [0.5] * 8, "spread") == [0.5] * 8
    (entry,) = entries(folder)
    assert disk_cache.value(lambda: "missed", "spread") == [0.5] * 8
    flip(entry, bit)
    assert disk_cache.value(lambda: "missed", "spread") == "missed"
    assert disk_cache.value(lambda: "missed again", "spread") == "missed"
    entry.unlink()


def test_an_entry_under_the_name_of_another_is_a_miss(folder):
    assert [disk_cache.value(lambda x=x: x, x) for x in "ab"] == ["a", "b"]
    first, second = entries(folder)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert [disk_cache.value(lambda: "missed", x) for x in "ab"] == ["missed", "missed"]


class Checkout:
    """A package of references of our own, in a process that `start` makes as good as new."""

    def __init__(self, root, monkeypatch):
        self.folder, self._monkeypatch = root / "references", monkeypatch
        self.folder.mkdir()
        (self.folder / "__init__.py").touch()
        monkeypatch.syspath_prepend(root)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setattr(source_stamp, "_ROOT", root)
        monkeypatch.setattr(source_stamp, "_PACKAGES", ("references",))

    def edit(self, gain):
        (self.folder / "gain.py").write_text(f"GAIN = {gain}")

    def start(self):
        """As the judge does, before a worker imports anything."""
        for name in [name for name in sys.modules if name.partition(".")[0] == "references"]:
            del sys.modules[name]
        source_stamp._content_if_untouched.cache_clear()
        self._monkeypatch.setenv(source_stamp.STAMP, environment.worker_environment("cpu")[source_stamp.STAMP])

    def load(self):
        return importlib.import_module("references.gain").GAIN

    def gain(self):
        return disk_cache.value(self.load, "gain")


@pytest.fixture
def checkout(folder, tmp_path, monkeypatch):
    made = Checkout(tmp_path.resolve(), monkeypatch)
    made.edit(1)
    made.start()
    yield made
    made.start()


@pytest.mark.parametrize(
    ("during_the_run", "its_result"),
    [
        ("load edit", 1),
        ("edit load", 2),
        ("edit load undo", 2),
        ("load ask edit", 1),
        ("ask edit", 2),  # The reference is imported only as its entry is made.
        ("load ask edit reload", 2),
    ],
)
def test_an_edit_during_a_run_misleads_no_later_run(checkout, during_the_run, its_result):
    steps = {
        "load": checkout.load,
        "reload": lambda: importlib.reload(sys.modules["references.gain"]),
        "ask": disk_cache.is_on,
        "edit": lambda: checkout.edit(2),
        "undo": lambda: checkout.edit(1),
    }
    for step in during_the_run.split():
        steps[step]()
    assert checkout.gain() == its_result
    for gain in (2, 1):
        checkout.edit(gain)
        checkout.start()
        assert checkout.gain() == gain
        assert disk_cache.value(lambda: "missed", "gain") == gain


def test_references_from_another_folder_are_not_cached(checkout, tmp_path, monkeypatch):
    (other := tmp_path / "other" / "references").mkdir(parents=True)
    (other / "__init__.py").touch()
    (other / "gain.py").write_text("GAIN = 3")
    assert checkout.gain() == 1
    checkout.start()
    monkeypatch.syspath_prepend(other.parent)
    assert (checkout.load(), checkout.gain()) == (3, 3)


def test_the_entries_that_were_used_longest_ago_are_pruned_from_both_folders(folder, monkeypatch):
    files = [place / f"entry {i}" for i, place in enumerate([folder, cache_files.jax_folder()] * 3)]
    for age, file in enumerate(files):
        cache_files.write_entry(file, bytes(10_000))
        os.utime(file, (1e9 - age, 1e9 - age))
    assert cache_files.read_entry(files[-1])
    monkeypatch.setenv(cache_files.SIZE_LIMIT, str(35_000 / 2**30))
    cache_files.prune()
    assert [file.exists() for file in files] == [True, True, False, False, False, True]


@pytest.mark.parametrize(
    ("name", "text"), [("KERNTWIN_CACHE", "maybe"), *(("KERNTWIN_CACHE_GIB", x) for x in ("-1", "nan", "2G"))]
)
def test_a_setting_that_cannot_be_read_is_refused_by_name(folder, monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(BadInput, match=f"{name}: expected .* got '{text}'"):
        cache_files.prune()


def test_a_speed_up_that_xla_does_not_know_is_skipped(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_COMPILER_OPTIONS", dict.fromkeys(("cpu", "gpu"), {"xla_of_the_past": 1}))  # noqa: RUF024
    assert run(2, "f") == (2, True)
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setattr(environment, "_TRIED_JAXLIBS", ())
    for device, flags in environment._XLA_FLAGS.items():
        environment._xla_takes.cache_clear()
        assert environment.worker_environment(device)["XLA_FLAGS"] == flags
    monkeypatch.setitem(environment._XLA_FLAGS, "cpu", "--xla_of_the_past=1")
    assert "XLA_FLAGS" not in environment.worker_environment("cpu")


THEIRS = """
from compare import Case, Op
OP = Op("theirs", lambda x: 2 * x, lambda x: 2 * x, [Case("a-T75-bf16", lambda d: {"x": d.normal(8)}, checks=())])
"""


@pytest.mark.slow
def test_a_run_survives_a_flipped_bit_in_every_entry_and_the_switch_covers_both_folders(folder, tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)

    def command(**variables):
        args = ("run", "solve_tril", "theirs:OP", "-k", "T75-bf16", "--jobs", 1)
        inherited = dict.fromkeys(("JAX_COMPILATION_CACHE_DIR", cache_files.FOLDER, source_stamp.STAMP))
        result = python("-m", "compare", *args, cwd=tmp_path, **inherited | variables)
        assert (result.returncode, "Warning" in result.stderr) == (0, False), result.stdout + result.stderr

    command(KERNTWIN_CACHE="0", JAX_COMPILATION_CACHE_DIR=str(cache_files.jax_folder()))
    assert entries(folder.parent) == []
    command()
    assert entries(folder) and entries(cache_files.jax_folder())
    for file in (files := entries(folder.parent)):
        flip(file, 4 * file.stat().st_size)
    command()
    assert [file for file in entries(folder) if cache_files.read_entry(file) is None] == []
    assert any(cache_files.read_entry(file) for file in entries(cache_files.jax_folder()))
    command(KERNTWIN_CACHE_GIB="0")
    assert files and entries(folder.parent) == []
