"""The import rules. A helper that both sides shared would be a bug that both sides shared."""

import ast
import sys

import pytest
from helpers import ROOT, python

# Inside `compare`, a module may import only from its own layer and the ones below it.
LAYERS = [
    {"errors", "files"},
    {"op", "result"},
    {"dumps", "entries", "capturing"},
    {"bridge", "noise", "metrics", "budget", "poison", "bounds", "report", "machine", "ops"},
    {"oracle", "trial", "groups"},
    {"checks"},
    {"runner", "selection", "sanitize", "merge", "replay"},
    {"worker", "pool", "api", "suite", "mutate", "bench", "alarms", "pytest_plugin"},
    {"cli", "__main__", "__init__"},
]


def imports(package):
    """(module, imported module) for every import statement, nested ones too, as tuples of names."""
    for path in sorted((ROOT / package).rglob("*.py")):
        module = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = module[: -node.level] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
                yield from ((module, (*base, alias.name)) for alias in node.names)


@pytest.mark.parametrize(("package", "allowed"), [("torch_impl", {"torch", "triton"}), ("jax_ref", {"jax"})])
def test_each_side_needs_only_its_own_framework(package, allowed):
    assert {target[0] for _, target in imports(package)} - sys.stdlib_module_names == allowed | {package, "numpy"}


def test_imports_inside_compare_run_one_way():
    layer = {name: i for i, names in enumerate(LAYERS) for name in names}
    inner = [(module, target) for module, target in imports("compare") if target[0] == "compare"]
    assert inner
    assert [(m, t) for m, t in inner if layer[t[1]] > layer[m[1]]] == []
    assert {t[1] for m, t in inner if m[1] == "report"} <= {"report", "result"}


def test_only_the_declarations_import_both_sides():
    outside = [(module, target) for module, target in imports("compare") if module[1] != "ops"]
    assert not [module for module, target in outside if target[0] == "jax_ref"]
    assert {target[1] for _, target in outside if target[0] == "torch_impl"} == {"interpreter"}


def test_no_check_names_an_op_and_only_the_bridge_uses_dlpack():
    for path in (ROOT / "compare" / "checks").glob("*.py"):
        assert not [word for word in ("kda", "moe", "psgd", "solve_tril") if word in path.read_text().lower()], path
    assert [path.name for path in (ROOT / "compare").rglob("*.py") if "from_dlpack" in path.read_text()] == [
        "bridge.py"
    ]


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("torch_impl", ["jax", "ml_dtypes", "rich", "click", "compare", "jax_ref"]),
        ("jax_ref", ["torch", "triton", "compare"]),
        ("compare.cli", ["torch", "jax"]),
        ("compare.pytest_plugin", ["torch", "jax"]),
    ],
)
def test_importing_loads_nothing_else(module, absent):
    result = python("-c", f"import sys, {module}; print([name for name in {absent} if name in sys.modules])")
    assert result.stdout.strip() == "[]", result.stderr


def test_importing_changes_no_global_setting():
    script = """
import os, jax, torch
from triton.runtime.interpreter import InterpreterBuilder
def settings():
    return (dict(os.environ), dict(jax.config.values), torch.get_default_dtype(), torch.get_float32_matmul_precision(),
            torch.get_rng_state().tolist(), dict(vars(InterpreterBuilder)))
before = settings()
import torch_impl, jax_ref, compare.api, compare.ops, compare.checks.runner
assert settings() == before
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
