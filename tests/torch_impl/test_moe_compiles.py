import json
import re

import pytest
from compile_kernels import SHARED_BYTES
from descriptors import wrong_descriptors
from helpers import ROOT, python

# The cards share the work. sm_86 and sm_89 have the least shared memory, and Hopper has a path of its own.
GROUPS = {80: ["few"], 86: ["widest"], 89: ["model"], 90: ["model", "fp16", "short"], 100: ["model"]}
NO_PRODUCTS = {"count_kernel", "place_kernel", "combine_kernel", "rescale_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100])
def test_forward_and_backward_compile_within_the_cards_shared_memory(capability):
    result = python("tests/compile_moe.py", capability, *GROUPS[capability], TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    source = "".join(path.read_text() for path in (ROOT / "torch_impl/moe_lora").glob("*.py"))
    absent = set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)) - {k["kernel"] for k in kernels}
    assert absent <= (set() if capability == 90 else {"rescale_kernel", "low_rank_kernel"})
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability] or k["unset_reads"]] == []
    assert all(k["tensor_cores"] for k in kernels if k["kernel"] not in NO_PRODUCTS)


@pytest.mark.parametrize(("source", "wrong"), [("UR8", False), ("UR6", True), ("UR20", True)])
def test_a_descriptor_from_a_stale_or_an_unset_register_is_found(source, wrong):
    product = "HGMMA.64x32x8.F32.TF32 R40, R80, gdesc[UR8], R40"
    program = ["ULDC.64 UR6, c[0x0][0x208]", "S2UR UR8, SR_CgaCtaId", f"UIADD3 UR10, UP0, {source}, 0x2, URZ"]
    program += ["UMOV UR11, 0x40000040", product, "EXIT"]
    assert wrong_descriptors({16 * i: line for i, line in enumerate(program)}) == [product] * wrong
