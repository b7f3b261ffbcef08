import ast
import os
import re
import sys
import tomllib

import pytest
from helpers import ROOT, python


def test_every_dependency_has_an_exact_pin():
    pinned = set(re.findall(r'"([\w-]+)(?:\[\w+\])?==[\d.]+"', (ROOT / "noxfile.py").read_text()))
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0] for line in wanted} <= pinned


def test_no_dependency_has_an_upper_bound():
    """pip would downgrade a training environment to meet one, and exit with 0."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line for line in wanted if not re.fullmatch(r"[\w-]+>=[\d.]+", line)] == []


def test_the_source_imports_only_what_the_package_depends_on():
    """CI has one environment for all sessions, where the tests' own dependencies would hide a missing one."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    known = {re.match(r"[\w-]+", line)[0] for line in wanted} | {"jaxlib", "markupsafe", *sys.stdlib_module_names}
    packages = ("compare", "jax_ref", "torch_impl")
    files = [file for name in packages for file in (ROOT / name).rglob("*.py") if file.name != "pytest_plugin.py"]
    statements = [node for file in files for node in ast.parse(file.read_text()).body]
    imported = {alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in statements if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.partition(".")[0] for name in imported} - known == {"jax_ref", "torch_impl"}


def nox(folder, driver, *args):
    """On a machine whose nvidia-smi reports this driver."""
    pytest.importorskip("nox")
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\n")
    (folder / "nvidia-smi").chmod(0o755)
    path = os.pathsep.join([str(folder), os.environ["PATH"]])
    return python("-m", "nox", "--envdir", folder / "envs", *args, PATH=path, CUDA_VISIBLE_DEVICES=None)


@pytest.mark.parametrize(("driver", "message"), [("570.86.10", "needs driver 580; this is 570.86.10"), ("", "No GPU")])
def test_a_machine_that_cannot_run_the_gpu_pins_is_told_before_any_download(driver, message, tmp_path):
    result = nox(tmp_path, driver, "-s", "gpu_compare")
    assert (result.returncode, message in result.stderr, "pip install" in result.stderr) == (1, True, False)


def test_the_cpu_pins_never_see_a_gpu(tmp_path):
    (tmp_path / "test_hidden.py").write_text("import os\ndef test(): assert os.environ['CUDA_VISIBLE_DEVICES'] == ''")
    result = nox(tmp_path, "580.1", "--no-venv", "-s", "tests", "--", tmp_path / "test_hidden.py", "-n", 0)
    assert (result.returncode, "1 passed" in result.stdout) == (0, True), result.stdout + result.stderr
