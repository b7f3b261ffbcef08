import json
import re

import pytest
from compile_kernels import SHARED_BYTES
from helpers import ROOT, python

MATMUL_KERNELS = {"prepare", "scan", "scan_back", "grad_values", "grad_keys", "solve", "gate_up", "down"}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_within_the_cards_shared_memory(capability):
    result = python("tests/compile_kernels.py", capability, "model", TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    source = "".join(path.read_text() for path in (ROOT / "torch_impl").rglob("*.py"))
    assert {k["kernel"] for k in kernels} == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability]] == []
    assert all(k["tensor_cores"] for k in kernels if k["kernel"].removesuffix("_kernel") in MATMUL_KERNELS)
