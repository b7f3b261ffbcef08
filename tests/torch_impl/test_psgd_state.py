"""State and parameters that are moved, replaced, edited or shared between steps."""

import copy
import gc

import pytest
import torch
from psgd_steps import assert_same, parameters, saved, train
from torch.multiprocessing.reductions import StorageWeakRef

from torch_impl import PSGDQuad

TWO = [(4, 4), (4, 4)]


def _entries(optimizer):
    return [(state, name) for state in optimizer.state.values() for name in state if name != "step"]


def _swap_data(state, name):
    state[name].data = state[name].data.to("cpu", copy=True).to(state[name].device)


def _leave_on_the_host(state, name):
    state[name] = state[name].to("cpu", copy=True)


def _swap_storage(state, name):
    torch.utils.swap_tensors(state[name], state[name].clone())


def _free_and_refill(state, name):
    kept, storage = state[name].clone(), state[name].untyped_storage()
    storage.resize_(0)
    storage.resize_(kept.nbytes)
    state[name].copy_(kept)


def _widen(state, name):
    state[name].data = state[name].data.double()


def _transpose_memory(state, name):
    state[name].data = state[name].t().contiguous().t()


def _misalign(state, name):
    x = state[name]
    x.data = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.fixture(scope="module")
def undisturbed(device):
    optimizer = PSGDQuad(parameters(device, shapes=TWO), 0.1)
    return train(optimizer, range(2)), optimizer.state_dict()


@pytest.mark.parametrize(
    "move", [_swap_data, _leave_on_the_host, _swap_storage, _free_and_refill, _widen, _transpose_memory, _misalign]
)
def test_a_moved_state_steps_and_is_saved_as_if_it_had_stayed(device, undisturbed, move):
    optimizer = PSGDQuad(parameters(device, shapes=TWO), 0.1)
    for p in train(optimizer, [0]):
        p.data = p.data.clone()
    for state, name in _entries(optimizer):
        move(state, name)
    assert_same((train(optimizer, [1]), saved(optimizer.state_dict())), undisturbed)


def test_the_step_sees_an_edit_through_data_and_writes_the_tensors_that_it_was_given(device):
    optimizer = PSGDQuad(parameters(device, shapes=TWO), 0.1)
    first, second = train(optimizer, [0])
    optimizer.state[first]["Q0"].data.mul_(2)
    momentum = optimizer.state[first]["momentum"] = torch.ones_like(first)
    del optimizer.state[second]
    resumed = PSGDQuad(copy.deepcopy([first, second]))
    resumed.load_state_dict(saved(optimizer.state_dict()))
    assert_same(train(optimizer, [1]), train(resumed, [1]))
    assert_same(momentum, (1 + first.grad) / 2)
    assert_same(optimizer.state[second]["momentum"], second.grad)


def test_offloading_one_parameters_state_frees_it(device):
    optimizer = PSGDQuad(parameters(device, shapes=TWO))
    state = optimizer.state[train(optimizer, range(2))[0]]
    tensors = [x for x in state.values() if torch.is_tensor(x)]
    storages = [StorageWeakRef(x.untyped_storage()) for x in tensors]
    for x in tensors:
        x.data = x.data.to("cpu", copy=True)
    gc.collect()
    assert [storage.expired() for storage in storages] == [True] * 5


def _tied(optimizer, p, q):
    q.data = p.data


def _overlapping(optimizer, p, q):
    memory = torch.cat([p.data, q.data])
    p.data, q.data = memory[:4], memory[3:7]


def _listed_twice(optimizer, p, q):
    optimizer.param_groups[0]["params"][1] = p


def _shared_state(optimizer, p, q):
    optimizer.state[q]["Q1"] = optimizer.state[p]["Q0"]


def _expanded(optimizer, p, q):
    q.data = q.data[0].expand(4, 4)


def _resized(optimizer, p, q):
    q.data, q.grad = q.data[:3], None
    q.grad = torch.ones_like(q)


def _stale_gradient(optimizer, p, q):
    q.data = q.data[:3]


def _learned_rate(optimizer, p, q):
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, requires_grad=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_tied, "parameter 1: it shares memory with parameter 0"),
        (_overlapping, "parameter 1: it shares memory with parameter 0"),
        (_listed_twice, "parameter 1: it shares memory with parameter 0"),
        (_shared_state, "Q1 of parameter 1: it shares memory with Q0 of parameter 0"),
        (_expanded, "parameter 1: .* expanded"),
        (_resized, r"momentum of parameter 1 with shape \[3, 4\], got \[4, 4\]"),
        (_stale_gradient, r"parameter 1: expected a gradient \[3, 4\]"),
        (_learned_rate, "lr: .* requires a gradient"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name_and_nothing_changes(device, spoil, message):
    optimizer = PSGDQuad(parameters(device, shapes=TWO))
    params = train(optimizer, [0])
    spoil(optimizer, *params)
    before = saved([list(optimizer.state.values()), params])
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_same([list(optimizer.state.values()), params], before)


def test_a_freed_storage_is_refused(device):
    optimizer = PSGDQuad(parameters(device, shapes=TWO))
    optimizer.state[train(optimizer, [0])[1]]["momentum"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="momentum of parameter 1: its storage has been freed"):
        optimizer.step()


def test_parameters_that_only_interleave_step_as_separate_ones(device, undisturbed):
    fused = torch.cat(parameters(device, shapes=TWO), 1).detach()
    train(PSGDQuad([torch.nn.Parameter(part) for part in fused.chunk(2, 1)], 0.1), range(2))
    assert_same(list(fused.chunk(2, 1)), undisturbed[0])


def test_a_gradient_may_lie_in_a_parameter_or_in_the_state(device):
    def run(alias):
        params = parameters(device, shapes=[(4, 4)] * 3)
        optimizer = PSGDQuad([{"params": [p]} for p in params], 0.1)
        first, second, third = train(optimizer, [0])
        first.grad, second.grad, third.grad = map(alias, (first.data, first.data, optimizer.state[first]["momentum"]))
        optimizer.step()
        return params

    assert_same(run(lambda x: x), run(torch.clone))


def test_options_may_be_tensors(device):
    def run(number):
        options = {"lr": 0.25, "momentum": 0.25, "weight_decay": 0.5, "preconditioner_init_scale": 2.0, "betaL": 0.5}
        options |= {"damping": 0.125, "lr_preconditioner": 0.5, "preconditioner_update_probability": 1.0}
        options = {name: number(x) for name, x in options.items()} | {"grad_clip_max_amps": (number(0.5), number(1.0))}
        return train(PSGDQuad(parameters(device, shapes=[(5,), ()]), **options), range(2))

    assert_same(run(lambda x: torch.tensor([x], device=device)), run(float))
    with pytest.raises(ValueError, match=r"lr: expected a number of at least 0, got a tensor \[2\]"):
        PSGDQuad(parameters(device), lr=torch.ones(2))
    with pytest.raises(ValueError, match=r"weight_decay: .* requires a gradient"):
        PSGDQuad(parameters(device), weight_decay=torch.ones((), requires_grad=True))


def test_autograd_notices_a_step_between_a_forward_and_its_backward(device):
    optimizer = PSGDQuad(params := parameters(device, shapes=[(5,)]))
    loss = params[0].square().sum()
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
