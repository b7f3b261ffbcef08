"""Inputs and results may be nested. Each tensor in them is widened, guarded, and named by its path."""

import dataclasses
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
import torch
from helpers import failed
from hypothesis import given, settings
from hypothesis import strategies as st

import compare
from compare import Carry, Case, Op
from compare.declare import EXTRA_CHECKS, tree

pytestmark = pytest.mark.usefixtures("unexplained")


@dataclasses.dataclass(frozen=True)
class Quantised:
    data: torch.Tensor
    scale: torch.Tensor
    block: int = 4
    name: str = "rows"


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def verify(kernel, reference, draw, checks=(), dtype=torch.float32, case=None, **fields):
    return compare.verify(
        Op("op", kernel, reference, [Case("case", draw, dtype, checks=checks, **case or {})], **fields)
    )


def judged(report, check):
    return [row.tensor for row in report.rows if row.check == check]


def layer_inputs(draw):
    layers = [{"w": draw.normal(16, 16), "ids": draw.integers(16, high=16)} for _ in range(2)]
    return {"x": draw.normal(8, 16), "p": {"layers": layers, "q": Quantised(draw.normal(16), draw.normal(1)), "n": 2}}


def layers(x, p):
    for layer in p["layers"]:
        x = (x @ layer["w"])[:, layer["ids"]]
    return x * p["q"].data * p["q"].scale * p["n"]


def test_a_branch_in_differentiable_stands_for_each_of_its_floats():
    report = verify(layers, layers, layer_inputs, EXTRA_CHECKS, differentiable=("p",))
    assert report.ok
    assert judged(report, "gradients") == ["dp.layers.0.w", "dp.layers.1.w", "dp.q.data", "dp.q.scale"]


def test_a_wrong_gradient_is_named_by_its_path_and_a_frozen_branch_has_none():
    def wrong(x, p):
        w = p["layers"][1]["w"]
        p["layers"][1] = p["layers"][1] | {"w": 2 * w - w.detach()}
        return layers(x, p)

    report = verify(wrong, layers, layer_inputs, differentiable="p", mutates="p.layers.1", case={"frozen": "p.q"})
    assert judged(report, "gradients") == ["dp.layers.0.w", "dp.layers.1.w"]
    assert failed(report) == {"dp.layers.1.w"}


def test_the_reference_gets_every_nested_float_in_fp64():
    seen = {}

    def reference(x, p):
        seen.update({path: leaf.dtype for path, leaf in tree.leaves(p).items() if isinstance(leaf, jax.Array)})
        return layers(x, p)

    assert verify(layers, reference, layer_inputs).ok
    assert {path for path, dtype in seen.items() if dtype == jnp.float64} == {
        "layers.0.w",
        "layers.1.w",
        "q.data",
        "q.scale",
    }


def _zeroes(p):
    p["q"].scale.zero_()


def _rebinds(p):
    p["q"] = dataclasses.replace(p["q"], scale=torch.zeros(1))


def _writes_past(p):
    p["q"].scale.as_strided((2,), (1,))[1] = 0


@pytest.mark.parametrize(
    ("spoil", "mutates", "is_allowed"),
    [
        (_zeroes, (), False),
        (_zeroes, "p.layers", False),
        (_zeroes, "p.q.scale", True),
        (_zeroes, "p", True),
        (_rebinds, (), False),
        (_writes_past, "p", False),
    ],
)
def test_a_nested_input_is_guarded(spoil, mutates, is_allowed):
    def kernel(x, p):
        y = layers(x, p)
        spoil(p)
        return y

    report = verify(kernel, layers, layer_inputs, ("determinism", "stale"), mutates=mutates)
    assert {(row.check, row.tensor) for row in report.failures} == (set() if is_allowed else {("memory", "p.q.scale")})


def test_a_stale_copy_of_a_nested_weight_is_caught():
    copies = {}

    def kernel(x, p):
        return x @ copies.setdefault(p["w"].data_ptr(), (p["w"], p["w"].clone()))[1]

    def draw(draw):
        return {"x": draw.normal(4, 8), "p": {"w": draw.normal(8, 8)}}

    assert [row.check for row in verify(kernel, lambda x, p: x @ p["w"], draw, "edited").failures] == ["stale"]


def rows(draw):
    return {"x": draw.normal(8, 16)}


@pytest.mark.parametrize(
    ("nest", "outputs", "paths"),
    [
        (lambda a, b: {"a": a, "b": b}, "y", ["y.a", "y.b"]),
        (lambda a, b: {"b": b, "a": a}, ("a", "b"), ["a", "b"]),
        (lambda a, b: [a, b], "y", ["y.0", "y.1"]),
        (lambda a, b: Pair(a, b), "y", ["y.first", "y.second"]),
        (lambda a, b: (a, {"none": None, "rest": [b]}), ("o", "state"), ["o", "state.rest.0"]),
        (lambda a, b: Quantised(a, b), "y", ["y.data", "y.scale", "y.block"]),
    ],
)
def test_each_nested_result_is_judged_under_its_path(nest, outputs, paths):
    def right(x):
        return nest(2 * x, -x)

    report = verify(right, right, rows, EXTRA_CHECKS, outputs=outputs, differentiable="x")
    assert report.ok and judged(report, "accuracy") == paths
    assert failed(verify(lambda x: nest(2 * x, x), right, rows, outputs=outputs)) == {paths[1]}


def test_a_tuple_is_matched_by_position_and_a_record_by_name():
    assert verify(lambda x: (2 * x, -x), lambda x: Pair(2 * x, -x), rows).ok
    assert verify(lambda x: x.topk(2), lambda x: jax.lax.top_k(x, 2), rows).ok
    assert verify(lambda x: Quantised(2 * x, -x), lambda x: {"scale": -x, "data": 2 * x}, rows).ok


@pytest.mark.parametrize(
    ("kernel", "path", "reason"),
    [
        (lambda x: {"a": x}, "y.b", "expected a tensor, got NoneType"),
        (lambda x: {"a": x, "b": x, "c": x}, "y.c", "the reference has no such result"),
        (lambda x: {"a": x, "b": x.double()}, "y.b", "expected dtype torch.float32"),
        (lambda x: [x, x, x], "y", "expected 2 result(s), got 3"),
        (lambda x: x, "y", "expected a, b in it, got a Tensor"),
    ],
)
def test_results_that_are_nested_otherwise_fail(kernel, path, reason):
    (row,) = verify(kernel, lambda x: {"a": x, "b": x}, rows).failures
    assert (row.kind, row.tensor) == ("malformed", path) and reason in row.reason


def test_a_branch_declares_the_dtype_and_axes_of_the_leaves_that_they_fit():
    def kernel(x):
        return {"big": 2 * x.float(), "ids": x.argmax(-1), "small": -x, "sum": x.float().sum(-1)}

    def reference(x):
        return {"big": 2 * x, "ids": x.argmax(-1), "small": -x, "sum": x.sum(-1)}

    dtypes = {"y": torch.float32, "y.small": torch.bfloat16}
    report = verify(kernel, reference, rows, dtype=torch.bfloat16, output_dtypes=dtypes, axes={"y": ("token", "width")})
    assert report.ok
    axes = {row.tensor: list(row.worst_tile) for row in report.rows if row.check == "accuracy"}
    assert (axes["y.big"], axes["y.sum"]) == (["token", "width"], ["axis0"])


def test_a_nested_state_carries_over():
    def draw(draw):
        return {"x": draw.normal(9, 16), "state": {"sum": draw.normal(16)}}

    def running(x, state):
        y = state["sum"] + x.cumsum(0)
        return y, {"sum": y[-1]}

    def restarts(x, state):
        return running(x, state if len(x) == 9 else {"sum": 0 * state["sum"]})

    axes = dict.fromkeys(("x", "y"), ("token", "width"))
    fields = {"outputs": ("y", "last"), "axes": axes, "carry": Carry("token", "state", "last")}
    assert judged(compare.assert_matches(Op("op", running, running, [Case("case", draw)], **fields)), "continued")
    assert [row.check for row in verify(restarts, running, draw, "continued", **fields).failures] == ["continued"]


def test_a_jax_kernel_takes_and_returns_trees():
    def both(x, p):
        return {"y": layers(x, p), "record": Pair(x, -x)}

    assert verify(compare.from_jax(both), both, layer_inputs, differentiable=("x", "p")).ok


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"differentiable": "p.layer"},
            "`differentiable` has 'p.layer', which is not an input. Did you mean 'p.layers'?",
        ),
        ({"differentiable": "p.layers.0.ids"}, "not a tensor of floats"),
        ({"mutates": "p.q.dat"}, "Did you mean 'p.q.data'?"),
        ({"output_dtypes": {"y.b": torch.float32}}, "`output_dtypes` has 'y.b', which is not among the results"),
        ({"axes": {"p.q.data": ("a", "b")}}, "`axes` gives p.q.data the 2 axes"),
        ({"differentiable": "p", "static": "p.q"}, "p.q.data is both `static` and `differentiable`"),
        ({"mutates": "dy"}, "`mutates` has the cotangent dy, but no input is `differentiable`"),
    ],
)
def test_a_wrong_path_is_named(fields, message):
    with pytest.raises(ValueError) as caught:
        verify(layers, layers, layer_inputs, **fields)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("p", "message"),
    [
        (torch.nn.Linear(2, 2), "the input p is a Linear that holds tensors"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two values have the path 'p.a.b'"),
    ],
)
def test_inputs_that_cannot_be_given_slots_are_refused(p, message):
    with pytest.raises(ValueError, match=message):
        verify(lambda x, p: x, lambda x, p: x, lambda draw: rows(draw) | {"p": p})


@pytest.mark.parametrize("name", ["ax", "dx", "x2"])
def test_an_input_does_not_get_the_axes_of_another_with_a_like_name(name):
    def add(**inputs):
        return inputs["x"] + inputs[name].T

    def draw(draw):
        return {"x": draw.normal(8, 16), name: draw.normal(16, 8)}

    report = verify(add, add, draw, differentiable=("x", name), axes={"x": ("token", "width")})
    axes = {row.tensor: list(row.worst_tile) for row in report.rows if row.check == "gradients"}
    assert report.ok and axes == {"dx": ["token", "width"], f"d{name}": ["axis0", "axis1"]}


def _branches(inner):
    keyed = st.dictionaries(st.sampled_from(["a", "b", "w.0", 7]), inner, max_size=3)
    return st.one_of(
        keyed,
        keyed.map(OrderedDict),
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(Pair, inner, inner),
        st.builds(Quantised, inner, inner),
    )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.recursive(st.integers() | st.none(), _branches), st.data())
def test_replacing_leaves_changes_those_alone_and_keeps_every_type(nested, data):
    original = {"root": nested}
    before, kinds = tree.leaves(original), [(path, type(node)) for path, node in tree.walk(original)]
    changes = {path: f"new {path}" for path in before if data.draw(st.booleans())}
    changed = tree.replaced(original, changes)
    assert tree.leaves(changed) == before | changes and tree.leaves(original) == before
    assert [(path, type(node)) for path, node in tree.walk(changed) if path not in changes] == [
        pair for pair in kinds if pair[0] not in changes
    ]
