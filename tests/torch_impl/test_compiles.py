import json
import re

import pytest
import sass
from compile_kernels import SHARED_BYTES
from helpers import ROOT, python

MATMUL_KERNELS = {"decays", "prepare", "low_rank", "scan", "scan_back", "grad_values", "grad_keys", "solve", "project"}
MATMUL_KERNELS |= {"apply", "symmetric"}
MOST_SPILLED = 1024  # bytes. Scans that spilled several times as much took from 10 to 50 times as long.


def compiled(capability, *groups):
    result = python("tests/compile_kernels.py", capability, *groups, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_the_widest_tiles_fit_the_smallest_cards():
    """sm_86 and sm_89 have the same shared memory, so they share the work: sm_89 takes the sizes of real models."""
    assert max(k["shared"] for k in compiled(86, "widest")) <= SHARED_BYTES[86] == SHARED_BYTES[89]


@pytest.mark.parametrize("capability", [90, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 89, 100))])
def test_every_kernel_compiles_within_the_cards_shared_memory(capability):
    """MoE-LoRA's forward is among them. test_moe_compiles.py has all of its kernels."""
    groups, not_on_this_card = (["model", "scaled"], set()) if capability == 90 else (["model"], {"shares_kernel"})
    kernels = compiled(capability, *groups)
    source = "".join(path.read_text() for path in (ROOT / "torch_impl").rglob("*.py") if "moe_lora" not in path.parts)
    defined = set(re.findall(r"^@.*\ndef (\w+_kernel)\(", source, re.MULTILINE))
    assert defined - {k["kernel"] for k in kernels} == not_on_this_card
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability]] == []
    assert all(k["tensor_cores"] for k in kernels if k["kernel"].removesuffix("_kernel") in MATMUL_KERNELS)
    assert [k for k in kernels if k["unset_reads"]] == []
    assert [k for k in kernels if k["kernel"].startswith("scan") and k["spilled"] > MOST_SPILLED] == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
def test_the_scans_of_context_parallelism_compile(capability):
    kernels = compiled(capability, "ranks")
    assert {"scan_kernel", "scan_back_kernel", "compose_kernel"} < {k["kernel"] for k in kernels}
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability] or k["unset_reads"]] == []


@pytest.mark.slow
def test_heads_of_other_sizes_and_dtypes_fit_hopper():
    kernels = compiled(90, "heads")
    assert [k for k in kernels if k["spilled"] > MOST_SPILLED] == []
    assert "norms_kernel" in {k["kernel"] for k in kernels}
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[90] or k["unset_reads"]] == []


def test_a_descriptor_that_one_path_leaves_unset_is_found():
    product = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24"
    program = ["UMOV UR6, 0x1", "@P0 BRA 0x30", "UMOV UR7, 0x2", product, "EXIT"]
    assert sass.wrong_descriptors({16 * i: line for i, line in enumerate(program)}) == [product]
    program[1] = "NOP"
    assert sass.wrong_descriptors({16 * i: line for i, line in enumerate(program)}) == []


@pytest.mark.parametrize(("source", "wrong"), [("UR8", False), ("UR6", True), ("UR20", True)])
def test_a_descriptor_from_a_stale_or_an_unset_register_is_found(source, wrong):
    product = "HGMMA.64x32x8.F32.TF32 R40, R80, gdesc[UR8], R40"
    program = ["ULDC.64 UR6, c[0x0][0x208]", "S2UR UR8, SR_CgaCtaId", f"UIADD3 UR10, UP0, {source}, 0x2, URZ"]
    program += ["UMOV UR11, 0x40000040", product, "EXIT"]
    assert sass.wrong_descriptors({16 * i: line for i, line in enumerate(program)}) == [product] * wrong
