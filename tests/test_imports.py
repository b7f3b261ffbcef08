"""The import rules. A helper that both sides shared would be a bug that both sides shared."""

import ast
import graphlib
import sys

import pytest
from helpers import ROOT, python

# The parts of `compare`, from the top down. Each may import only from those after it.
ORDER = """
    __main__ __init__ cli pytest_plugin api commands workers models ops dumps checks harness budget declare
    report result run_info row stored files errors
""".split()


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


@pytest.mark.parametrize(("package", "needed"), [("torch_impl", {"torch", "triton"}), ("jax_ref", {"jax"})])
def test_each_side_needs_only_its_own_framework(package, needed):
    when_used = {"cuda", "peft", "transformers"} if package == "torch_impl" else {"optax"}
    found = {target[0] for _, target in imports(package)} - sys.stdlib_module_names - when_used
    assert found == needed | {package, "numpy"}


def test_each_folder_imports_only_those_below_it():
    assert {path.stem for path in (ROOT / "compare").iterdir()} - {"__pycache__"} == set(ORDER)
    inner = [(module, target) for module, target in imports("compare") if target[0] == "compare"]
    assert [(m, t) for m, t in inner if ORDER.index(t[1]) < ORDER.index(m[1])] == []


@pytest.mark.parametrize("package", ["compare", "torch_impl", "jax_ref"])
def test_no_import_cycle(package):
    def module_of(target):
        while not ((path := ROOT.joinpath(*target)).with_suffix(".py").is_file() or path.is_dir()):
            target = target[:-1]
        return (*target, "__init__") if path.is_dir() else target

    graph = graphlib.TopologicalSorter()
    for module, target in imports(package):
        if target[0] == package:
            graph.add(module, module_of(target))
    assert len(list(graph.static_order())) > 5  # A cycle raises.


def test_the_judge_patches_triton_in_one_place():
    public = {("triton",), ("triton", "language")}
    private = [module for module, target in imports("compare") if target[0] == "triton" and target not in public]
    assert {module[:3] for module in private} == {("compare", "harness", "patches")}


def test_only_the_declarations_import_both_sides():
    outside = [(module, target) for module, target in imports("compare") if module[1] != "ops"]
    assert not [module for module, target in outside if target[0] == "jax_ref"]
    assert {target[1] for _, target in outside if target[0] == "torch_impl"} == {"interpreter"}


def test_no_check_names_an_op_and_only_the_bridge_uses_dlpack():
    for path in (ROOT / "compare" / "checks").rglob("*.py"):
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
        ("kerntwin_pytest", ["torch", "jax", "compare"]),
        ("compare.api, compare.pytest_plugin", ["triton"]),
        ("compare.commands.run, compare.commands.alarms, compare.commands.bench.session", ["triton"]),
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
import torch_impl, jax_ref, compare.api, compare.ops.registry, compare.checks.runner
assert settings() == before
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
