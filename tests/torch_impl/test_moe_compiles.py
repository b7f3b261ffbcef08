import json
import re

import pytest
from compile_kernels import SHARED_BYTES
from helpers import ROOT, python

# The cards share the work. sm_86 and sm_89 have the least shared memory, and Hopper has a path of its own.
GROUPS = {80: ["few"], 86: ["widest"], 89: ["model"], 90: ["model", "fp16", "short", "cuda"], 100: ["model"]}
NO_PRODUCTS = {"count_kernel", "place_kernel", "combine_kernel", "rescale_kernel", "experts_first_kernel"}
NO_PRODUCTS |= {"add_shares_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100])
def test_forward_and_backward_compile_within_the_cards_shared_memory(capability):
    result = python("tests/compile_moe.py", capability, *GROUPS[capability], TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    source = "".join(path.read_text() for path in (ROOT / "torch_impl/moe_lora").glob("*.py"))
    absent = set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)) - {k["kernel"] for k in kernels}
    assert absent <= (set() if capability == 90 else {"rescale_kernel", "low_rank_kernel", "twofold_kernel"})
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability] or k["unset_reads"]] == []
    assert all(k["tensor_cores"] for k in kernels if k["kernel"] not in NO_PRODUCTS)
