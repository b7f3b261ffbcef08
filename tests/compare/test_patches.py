"""Each patch of Triton proves itself, and refuses where it no longer holds."""

import pytest
from triton.runtime import autotuner, interpreter

import compare
from compare.errors import CannotJudge
from compare.harness.patches.proof import PROOFS
from torch_impl import interpreter as corrections


@pytest.mark.parametrize("purpose", PROOFS)
def test_each_holds_on_this_version(purpose):
    assert PROOFS[purpose]() is None


def renamed(owner, name):
    return lambda monkeypatch: monkeypatch.delattr(owner, name)


def bypassed(monkeypatch):
    """As if a later Triton stored through another method, and kept the old one."""
    builder = interpreter.InterpreterBuilder
    store = builder.create_masked_store
    monkeypatch.setattr(
        builder, "create_store", lambda self, p, x, *rest: store(self, p, x, self.get_int1(True), *rest)
    )


@pytest.mark.parametrize(
    ("purpose", "change"),
    [
        ("check the interpreter's memory accesses", renamed(interpreter.InterpreterBuilder, "create_atomic_cas")),
        ("check the interpreter's memory accesses", bypassed),
        ("try each config of an autotuner", renamed(autotuner.Autotuner, "prune_configs")),
        ("see and replace the functions that a kernel runs", renamed(interpreter.InterpretedFunction, "rewrite")),
    ],
)
def test_a_changed_triton_is_refused_by_name(purpose, change, monkeypatch):
    change(monkeypatch)
    with pytest.raises(CannotJudge, match=f"patches Triton to {purpose}, and that patch does not hold on triton 3"):
        PROOFS[purpose]()


@pytest.mark.interpreter
def test_fp32_is_not_judged_where_tf32_would_go_unseen(monkeypatch):
    assert not corrections.install()
    monkeypatch.setattr(corrections, "install", lambda: {"tf32"})
    assert [row.kind for row in compare.verify("solve_tril", pattern="T64-fp32").rows] == ["unavailable"]
