"""Compiled references on disk: a later process loads them, and nothing stale or foreign comes from there."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ref
from compare.budget import kept
from compare.budget.reference import name_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(kept.FOLDER, str(tmp_path))
    return tmp_path


def run(gain, *key, x=None):
    """As in a new process. Returns the result's first element, and whether the function was traced."""
    traces = []

    def function(x):
        traces.append(x)
        return {"y": gain * jnp.exp(x - 1)}

    return float(kept.jit(function, *key)(jnp.ones(3) if x is None else x)["y"][0]), bool(traces)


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
    monkeypatch.setattr(kept, "_source", lambda: "a reference was edited")
    assert run(3, "f") == (3, True)
    monkeypatch.setattr(kept, "_source", lambda: "a comment was edited")
    monkeypatch.setattr(kept, "_compile", None)
    assert run(3, "f") == (3, True)


def test_what_jax_has_cached_itself_is_stored_whole(folder, monkeypatch):
    for place in ("first", "second", "second"):
        monkeypatch.setenv(kept.FOLDER, str(folder / place))
        assert run(2, "f")[0] == 2


def test_a_damaged_or_unwritable_folder_only_costs_time(folder, monkeypatch):
    run(2, "f")
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert [run(2, "f"), run(2, "f")] == [(2, True), (2, False)]
    monkeypatch.setenv(kept.FOLDER, str(next(folder.iterdir()) / "below a file"))
    assert [run(2, "f"), run(2, "f")] == [(2, True), (2, True)]


def test_a_users_reference_is_never_kept_even_under_the_name_of_ours(folder):
    mine = functools.wraps(jax_ref.solve_tril)(lambda A: A)
    assert name_of(jax_ref.solve_tril) and not name_of(jax_ref.solve_tril, mine)
    assert [run(2, name_of(mine)), run(3, name_of(mine))] == [(2, True), (3, True)]
    assert not list(folder.iterdir())
