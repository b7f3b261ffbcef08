"""Kernels and references as other people write them: Triton's GPU idioms, Pallas, and a reference in torch."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import triton
import triton.language as tl
from helpers import failed
from jax.experimental import pallas as pl
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import tanh as cuda_tanh

import compare
from compare import Case, Op
from compare.declare import EXTRA_CHECKS
from compare.report.terminal import as_text

exp = libdevice.fast_expf


def op(kernel, reference, dtype=torch.float32, checks=(), **fields):
    return Op(
        "op", kernel, reference, [Case("case", lambda d: {"x": d.uniform(8, 64)}, dtype, checks=checks)], **fields
    )


def launching(kernel, dtype=None, new=torch.empty_like):
    def run(x):
        y = new(x, dtype=dtype)
        kernel[(1,)](x, y, 1.5)
        return y

    return run


@triton.autotune([triton.Config({"STEP": step}) for step in (128, 256)], key=[])
@triton.jit
def idioms(x, y, scale, STEP: tl.constexpr):
    for block in range(512 // STEP):
        i = (block * STEP).to(tl.int64) + tl.arange(0, STEP)
        value = tl.load(x + i).to(tl.float32)
        tl.store(y + i, (libdevice.rsqrt(1 + value) + cuda_tanh(value) + exp(value)) * scale.to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autotuning_libdevice_and_casts_of_plain_numbers(dtype):
    declared = op(launching(idioms), lambda x: ((1 + x) ** -0.5 + jnp.tanh(x) + jnp.exp(x)) * 1.5, dtype, ("configs",))
    assert [row.tensor for row in compare.assert_matches(declared).rows if row.check == "configs"] == [
        "autotuner config 0",
        "autotuner config 1",
    ]


@triton.jit
def adding(x, y, scale):
    tl.atomic_add(y + tl.arange(0, 512), tl.load(x + tl.arange(0, 512)))


@pytest.mark.parametrize(("reset", "ok"), [(["y"], True), (None, False)])
def test_tuning_that_repeats_an_update_in_place_shows(reset, ok):
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (2, 4)], key=[], reset_to_zero=reset)(adding)
    assert compare.verify(op(launching(tuned, new=torch.zeros_like), lambda x: x)).ok == ok


@triton.jit
def to_fp8(x, y, scale):
    small = (tl.load(x + tl.arange(0, 512)) * 500).to(tl.float8e4nv)
    tl.store(y + tl.arange(0, 512), small.to(tl.float32))


def test_a_cast_to_fp8_rounds_and_saturates_as_on_a_gpu():
    assert compare.verify(op(launching(to_fp8), lambda x: jnp.minimum(x * 500, 448).astype(jnp.float8_e4m3fn))).ok


@triton.jit
def with_assembly(x, y, scale):
    value = tl.load(x + tl.arange(0, 512))
    tl.store(y + tl.arange(0, 512), tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.float32, True, 1))


@triton.jit
def with_rare_function(x, y, scale):
    value = tl.load(x + tl.arange(0, 512))
    tl.store(y + tl.arange(0, 512), libdevice.cyl_bessel_i0(value))


@pytest.mark.interpreter
@pytest.mark.parametrize("kernel", [with_assembly, with_rare_function])
def test_what_cannot_run_in_the_interpreter_is_unsupported_with_its_line(kernel):
    report = compare.verify(op(launching(kernel), lambda x: x))
    assert (report.exit_status, [row.kind for row in report.rows]) == (3, ["unavailable"])
    assert f"{__file__}:{kernel.fn.__code__.co_firstlineno + 3}, in {kernel.fn.__name__}" in as_text(report)


@pytest.mark.interpreter
def test_so_is_a_kernel_that_asks_for_the_gpu():
    report = compare.verify(op(lambda x: x * torch.cuda.get_device_properties(0).major, lambda x: x))
    assert [row.kind for row in report.rows] == ["unavailable"]


def asserts_cuda(x):
    assert x.is_cuda and x.ndim == 2
    return x.clone()


def raises_off_cuda(x):
    if x.device.type != "cuda":
        raise ValueError("wrong place")
    return x.clone()


def has_only_a_cuda_branch(x):
    if all(each.is_cuda for each in (x,)):
        return x.clone()
    else:
        raise NotImplementedError


def fails_in_its_cpu_branch(x):
    if not x.is_cuda:
        if x.shape[0] == 8:
            raise ValueError("a fault of the code for CUDA and CPU alike")
    return x.clone()


def fails_after_a_guard(x):
    assert x.is_cuda or x.is_cpu
    assert x.shape[0] == 7
    return x.clone()


@pytest.mark.interpreter
@pytest.mark.parametrize("kernel", [asserts_cuda, raises_off_cuda, has_only_a_cuda_branch])
def test_so_is_a_guard_on_the_device(kernel):
    report = compare.verify(op(kernel, lambda x: x))
    assert (report.exit_status, [row.kind for row in report.rows]) == (3, ["unavailable"])


@pytest.mark.interpreter
@pytest.mark.parametrize("kernel", [fails_in_its_cpu_branch, fails_after_a_guard])
def test_a_guard_on_the_device_excuses_no_other_exception(kernel):
    assert [row.kind for row in compare.verify(op(kernel, lambda x: x)).failures] == ["raised"]


@triton.jit
def python_on_tiles(x, y, scale, ABSENT: tl.constexpr = None):
    value = tl.load(x + tl.arange(0, 512))
    low, high = value < 0.25, value > 0.75
    chosen = tl.where(not low and not high, 1.0, 0.0) + tl.where(low or high, 4.0, 0.0)
    if ABSENT is not None and tl.load(ABSENT) > 0:
        chosen = -chosen
    tl.store(y + tl.arange(0, 512), chosen + max(min(value, 0.6), 0.4) + tl.log2(value + 1).floor() + value.exp().abs())


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_python_operators_and_methods_of_maths_work_on_tiles_as_on_a_gpu():
    def reference(x):
        return jnp.where((x < 0.25) | (x > 0.75), 4.0, 1.0) + x.clip(0.4, 0.6) + jnp.exp(x)

    assert compare.verify(op(launching(python_on_tiles), reference)).ok


def pallas(body, interpret, *arrays):
    options = {}
    if not interpret and jax.default_backend() == "gpu":
        from jax.experimental.pallas import triton as backend

        options["compiler_params"] = backend.CompilerParams()
    rows, like = pl.BlockSpec((2, 64), lambda i: (i, 0)), jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    specs = {"grid": (4,), "in_specs": [rows] * len(arrays), "out_specs": rows}
    return pl.pallas_call(body, like, interpret=interpret, **specs, **options)(*arrays)


def pallas_softmax(interpret, fault=1.0):
    def forward(x, y):
        e = jnp.exp(x[...].astype(jnp.float32))
        y[...] = (e / e.sum(-1, keepdims=True)).astype(y.dtype)

    def backward(y, dy, dx):
        p, g = y[...].astype(jnp.float32), dy[...].astype(jnp.float32)
        dx[...] = (p * (g - fault * (p * g).sum(-1, keepdims=True))).astype(dx.dtype)

    bare = functools.partial(pallas, forward, interpret)
    softmax = jax.custom_vjp(lambda x: bare(x))
    softmax.defvjp(lambda x: (bare(x),) * 2, lambda y, dy: (pallas(backward, interpret, y, dy),))
    return bare, softmax


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("interpret", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_a_pallas_kernel_with_its_gradient(interpret, dtype):
    def run(kernel, **options):
        declared = op(
            compare.from_jax(kernel),
            lambda x: jax.nn.softmax(x),
            dtype,
            EXTRA_CHECKS,
            differentiable="x",
        )
        return compare.verify(declared, **options)

    bare, softmax = pallas_softmax(interpret)
    assert (report := run(softmax, strict=True)).ok, as_text(report)
    assert failed(run(pallas_softmax(interpret, fault=0.5)[1])) == {"dx"}
    assert ([row.kind for row in run(bare).failures], run(bare, forward_only=True).ok) == (["no_backward"], True)


@pytest.mark.interpreter
def test_pallas_that_is_not_interpreted_needs_a_gpu():
    report = compare.verify(op(compare.from_jax(pallas_softmax(False)[0]), lambda x: jax.nn.softmax(x)))
    assert [row.kind for row in report.rows] == ["unavailable"]


def test_a_jax_kernel_takes_options_and_integers_and_gives_several_results():
    def kernel(x, ids, k=1):
        values, places = jax.lax.top_k(x[ids] @ x.T, k)
        return values, None, places

    def draw(d):
        return {"x": d.normal(40, 16), "ids": d.integers(9, high=40), "k": 3}

    fields = {"outputs": ("values", "absent", "places"), "differentiable": ("x",)}
    assert compare.verify(
        Op("top", compare.from_jax(jax.jit(kernel, static_argnames="k")), kernel, [Case("case", draw)], **fields)
    ).ok


@triton.jit
def doubling(x, y, ROW: tl.constexpr = 64):
    i = tl.program_id(0) * ROW + tl.arange(0, ROW)
    tl.store(y + i, 2 * tl.load(x + i))


def test_a_grid_function_gets_the_launchs_own_tensors():
    def kernel(x):
        doubling[lambda meta: (meta["x"].nelement() // meta["ROW"],)](x, y := torch.empty_like(x))
        return y

    assert compare.verify(op(kernel, lambda x: 2 * x)).ok
