import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks, refusal
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_impl import PSGDQuad
from torch_impl.psgd_quad.sharded import step as sharded

OPTIONS = {"lr": 0.05, "preconditioner_init_scale": None, "weight_decay": 0.1, "damping": 0.01, "seed": 3}


def _model(device):
    """On 3 ranks, the first layer's shards are uneven, and the second has an empty one."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2, bias=False)).to(device)


def _train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(16, 5, generator=torch.Generator().manual_seed(step)).to(next(model.parameters()).device)
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()


def _whole(model, optimizer):
    def full(x):
        return x.full_tensor() if isinstance(x, DTensor) else x

    return [{"p": full(p).detach(), **{n: full(x) for n, x in optimizer.state[p].items()}} for p in model.parameters()]


def _alone(device, steps):
    _train(model := _model(device), optimizer := PSGDQuad(model.parameters(), **OPTIONS), range(steps))
    return _whole(model, optimizer)


def _assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-5)


def _resume(model, folder):
    optimizer = PSGDQuad(model.parameters(), **OPTIONS | {"seed": 99})
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return optimizer


def _save(model, optimizer, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def _refusals(model, optimizer):
    """Each is caused on the last rank alone."""
    last, p, before = dist.get_rank() == dist.get_world_size() - 1, model[0].weight, _whole(model, optimizer)
    before, grad, said = copy.deepcopy(before), p.grad, []
    p.grad = None if last else grad
    said.append(refusal(optimizer.step))
    p.grad = grad
    with mock.patch.dict(optimizer.param_groups[0], seed=3 + last):
        said.append(refusal(optimizer.step))
    saved = optimizer.state_dict()
    saved["param_groups"][0]["format_version"] += last
    said.append(refusal(optimizer.load_state_dict, saved))
    half = nn.Parameter(torch.ones(2, dtype=torch.float16 if last else torch.float32, device=p.device))
    half.grad, fresh = torch.ones_like(half), PSGDQuad([p, half])
    said.append(refusal(fresh.step))
    assert not fresh.state
    torch.testing.assert_close(_whole(model, optimizer), before, rtol=0, atol=0)
    return said


def _fsdp_on_three(device, folder):
    model = fully_shard(_model(device), mesh=dist.init_device_mesh(device, (3,)))
    optimizer = PSGDQuad(model.parameters(), **OPTIONS)
    with mock.patch.object(sharded, "step_owned", side_effect=sharded.step_owned) as run:
        _train(model, optimizer, range(2))
    _save(model, optimizer, folder)
    stepped = [job.x.position for call in run.call_args_list for job in call.args[0]]
    held = sum(x.to_local().numel() for each in optimizer.state.values() for x in each.values() if type(x) is DTensor)
    full = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return _whole(model, optimizer), stepped, held, _refusals(model, optimizer), full


def _fsdp_and_tp_on_four(device, folder, full):
    mesh, found = dist.init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor")), []
    model = parallelize_module(_model(device), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = fully_shard(model, mesh=mesh["data"])
    with mock.patch.object(sharded, "ROUND_ELEMENTS", 1):
        _train(model, optimizer := _resume(model, folder), [2])
    found.append(_whole(model, optimizer))
    hybrid = fully_shard(_model(device), mesh=mesh)
    optimizer, options = PSGDQuad(hybrid.parameters(), **OPTIONS), StateDictOptions(full_state_dict=True)
    set_state_dict(hybrid, optimizer, model_state_dict=full[0], optim_state_dict=full[1], options=options)
    _train(hybrid, optimizer, [2])
    return [*found, _whole(hybrid, optimizer)]


@pytest.fixture(scope="module")
def on_three(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, *zip(*on_ranks(3, _fsdp_on_three, device, folder), strict=True)


def test_under_fsdp2_it_steps_as_one_process_does_and_resumes_on_other_meshes(device, on_three):
    folder, wholes, stepped, held, refusals, full = on_three
    expected = _alone(device, 2)
    for whole in wholes:
        _assert_close(whole, expected)
    assert sorted(stepped) == [[0, 0], [1, 1], [2, 2]]  # Each rank steps one parameter.
    assert sum(held) == sum(x.numel() for each in expected for n, x in each.items() if n[0] in "mQ")
    assert max(held) < 1.5 * sum(held) / 3
    for said in refusals:
        words = ["and rank 2 has no gradient", "'seed': 4", "format version 1, got 2", "got torch.float16"]
        assert all(each in error for each, error in zip(words, said, strict=True)), said

    expected = _alone(device, 3)
    for found in on_ranks(4, _fsdp_and_tp_on_four, device, folder, full[0]):
        _assert_close(found, [expected, expected])
    with pytest.warns(UserWarning, match="single process"):
        _train(model := _model(device), optimizer := _resume(model, folder), [2])
    _assert_close(_whole(model, optimizer), expected)


def _placed_by_hand(device):
    mesh, found = dist.init_device_mesh(device, (2,)), []
    torch.manual_seed(0)
    values, grads = torch.randn(2, 3, 5, 4, device=device), torch.randn(2, 3, 5, 4, device=device)
    plain = [nn.Parameter(x.clone()) for x in values]
    alone = PSGDQuad(plain, maximize=True, **OPTIONS)
    for p, grad in zip(plain, grads, strict=True):
        p.grad = grad
    alone.step()
    params = [
        nn.Parameter(distribute_tensor(x.detach().clone(), mesh, [how]))
        for x, how in zip(plain, (Shard(2), Replicate()), strict=True)
    ]
    optimizer = PSGDQuad(params, maximize=True)
    optimizer.load_state_dict(alone.state_dict())
    for p, grad in zip(params, grads, strict=True):
        p.grad = DTensor.from_local(grad / 2, mesh, [Partial()])
    optimizer.step(), alone.step()
    found = [p.full_tensor().detach() for p in params]
    return found, [p.detach() for p in plain], refusal(alone.load_state_dict, optimizer.state_dict())


def test_it_takes_one_processs_state_and_partial_gradients(device):
    for got, expected, said in on_ranks(2, _placed_by_hand, device):
        _assert_close(got, expected)
        assert "momentum of parameter 0 is a DTensor" in said


def _one_stage_of_five(device):
    mesh = dist.DeviceMesh(device, [[0, 1], [3, 4]])
    dist.new_group([0, 2])  # The mesh's ranks now differ in how many groups they are in.
    if mesh.get_coordinate() is None:
        return dist.barrier()
    torch.manual_seed(0)
    plain = [nn.Parameter(torch.randn(5, 3, device=device)) for _ in range(4)]
    placements = [[Replicate(), Shard(0)], [Shard(1), Shard(0)], [Shard(0), Replicate()], [Shard(0), Shard(0)]]
    params = []
    for p, how in zip(plain, placements, strict=True):
        p.grad = torch.randn_like(p)
        params.append(nn.Parameter(distribute_tensor(p.detach().clone(), mesh, how, src_data_rank=None)))
        params[-1].grad = distribute_tensor(p.grad, mesh, how, src_data_rank=None)
    optimizer = PSGDQuad(params, **OPTIONS)
    with mock.patch.object(dist, "new_group", side_effect=AssertionError("under NCCL, that needs the whole world")):
        optimizer.step()
        for state in optimizer.state.values():
            state.update({name: x.to("cpu", copy=True) for name, x in state.items() if name != "step"})
        optimizer.step()
        optimizer.param_groups[0]["seed"] += dist.get_rank() == 4
        said = refusal(optimizer.step)
    alone = PSGDQuad(plain, **OPTIONS)
    alone.step(), alone.step()
    found = [p.full_tensor().detach() for p in params]
    dist.barrier()
    return found, [p.detach() for p in plain], said


def test_it_steps_on_a_mesh_that_is_smaller_than_the_world_and_makes_no_group(device):
    found = on_ranks(5, _one_stage_of_five, device)
    assert found.pop(2) is None
    for got, expected, said in found:
        _assert_close(got, expected)
        assert "and rank 4 has" in said


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 1000), st.integers(1, 2**26)), min_size=1), st.integers(1, 9))
def test_each_job_has_one_owner_within_its_share_of_the_work_and_of_a_round(jobs, ranks):
    costs, sizes = zip(*jobs, strict=True)
    found, load = sharded.rounds(costs, sizes, ranks), Counter()
    assert sorted(job for owners in found for job in owners) == list(range(len(jobs)))
    for owners in found:
        for rank in range(ranks):
            own = [job for job in owners if owners[job] == rank]
            load[rank] += sum(costs[job] for job in own)
            assert len(own) < 2 or sum(sizes[job] for job in own) <= sharded.ROUND_ELEMENTS
    assert max(load.values()) <= sum(costs) / ranks + max(costs)
