import os
import re
import tomllib

import pytest
from helpers import ROOT, python


def test_every_dependency_has_an_exact_pin():
    pinned = set(re.findall(r'"([\w-]+)(?:\[\w+\])?==[\d.]+"', (ROOT / "noxfile.py").read_text()))
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0] for line in wanted} <= pinned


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
