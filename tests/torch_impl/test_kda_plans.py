"""Launch plans, and the eager path that skips the dispatcher."""

import weakref
from unittest import mock

import pytest
import torch
from helpers import on
from torch.utils._python_dispatch import TorchDispatchMode

from compare.ops.kda.inputs import KdaInputs
from torch_impl import chunk_kda, fused_recurrent_kda, plan


def test_scratch_lives_from_its_first_use_to_its_last(device):
    made, alive, allocate = [], [], torch.empty

    def planner(buffers, options):
        a, b, result = (buffers[0].new_empty((size,)) for size in (1, 2, 3))
        buffers[0].new_empty((4,))  # It is never used.
        for x in (a, b, a, result):
            x.plan.clear(x)
        return [result]

    def empty(*args, **kwargs):
        alive.append([len(x()) for x in made if x() is not None])
        made.append(weakref.ref(x := allocate(*args, **kwargs)))
        return x

    tensors = [torch.ones(1, device=device)]
    planned = plan.plan_for(planner, tensors, None)
    with mock.patch.object(torch, "empty", empty):
        assert planned.run(tensors)[0].tolist() == [0, 0, 0]
    assert alive == [[], [1], []]


def test_a_dispatch_mode_still_sees_the_ops(draw, device):
    """Selective checkpointing, FLOP counters and fake tensors rely on that."""
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    inputs = on(device, KdaInputs("model", 3, 1, 16, 16)(draw()))
    q = inputs["q"].requires_grad_()
    (direct,) = torch.autograd.grad(chunk_kda(**inputs)[0].sum(), q)
    with Recording():
        assert torch.equal(torch.autograd.grad(chunk_kda(**inputs)[0].sum(), q)[0], direct)
    assert [op for op in seen if "kerntwin" in op] == [
        "kerntwin.chunk_kda.default",
        "kerntwin.chunk_kda_backward.default",
    ]
    assert chunk_kda(**on("meta", inputs))[0].shape == (1, 3, 1, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("kda", [chunk_kda, fused_recurrent_kda])
def test_a_kept_plan_serves_other_tensors_and_holds_none(kda, draw):
    def inputs(seed):
        return on("cuda", KdaInputs("model", 150, 2, 128, 128)(draw(torch.bfloat16, seed)))

    expected = kda(**inputs(1))
    plan._kept.clear()
    first = inputs(0)
    held, references = kda(**first), [weakref.ref(first[name]) for name in ("q", "initial_state")]
    copies = [x.clone() for x in held]
    del first
    assert all(map(torch.equal, (*kda(**inputs(1)), *held), (*expected, *copies)))
    assert len(plan._kept) == 1
    assert [x() for x in references] == [None, None]
