import copy

import pytest
import torch
from helpers import ROOT, one_case, relative_error
from psgd_steps import assert_same, parameters, saved, train
from ranks import on_ranks

import compare
from compare import Draw
from compare.ops.psgd_quad import psgd_inputs
from torch_impl import PSGDQuad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_an_uninterrupted_one_whatever_its_seed(device, dtype):
    def idle(t, i):
        return (t + i) % 3 == 0

    whole = PSGDQuad(parameters(device, dtype), 0.1, damping=0.1, preconditioner_update_probability=0.7, seed=5)
    params = copy.deepcopy(train(whole, range(3), idle))
    resumed = PSGDQuad(params, seed=99)
    resumed.load_state_dict(saved(whole.state_dict()))
    assert resumed.state[params[0]]["L0"].dtype == torch.float64
    assert_same(train(resumed, range(3, 6), idle), train(whole, range(3, 6), idle))
    assert_same(resumed.state_dict(), whole.state_dict())


def test_a_copy_and_a_loaded_optimizer_share_nothing_with_their_source(device):
    source = PSGDQuad(parameters(device))
    loaded = PSGDQuad(copy.deepcopy(train(source, range(1))))
    loaded.load_state_dict(source.state_dict())
    copied = copy.deepcopy(source)
    expected = train(source, [1])
    assert_same(train(loaded, [1]), expected)
    assert_same(train(copied, [1]), expected)


def test_a_state_of_format_1_opens_whole_and_continues(device):
    """The file holds parameters and their state after 3 steps, and the parameters after 3 more."""
    fixture = torch.load(ROOT / "tests/data/psgd_quad_state_v1.pt", weights_only=True, map_location=device)
    optimizer = PSGDQuad([torch.nn.Parameter(p) for p in fixture["params"]], seed=1)
    optimizer.load_state_dict(fixture["optimizer"])
    assert_same(optimizer.state_dict(), fixture["optimizer"])
    for grads in fixture["grads"]:
        for p, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
            p.grad = grad
        optimizer.step()
    for p, later in zip(optimizer.param_groups[0]["params"], fixture["later"], strict=True):
        assert relative_error(p, later) < 16 * torch.finfo(p.dtype).eps


def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost(device):
    optimizer = PSGDQuad(parameters(device))
    train(optimizer, range(1))
    before = saved(optimizer.state_dict())
    newer, reshaped = saved(before), saved(before)
    newer["param_groups"][0]["format_version"] = 2
    reshaped["state"][2]["Q0"] = torch.ones(6)
    for state, message in [
        (newer, "format version 1, got 2"),
        (torch.optim.AdamW(parameters(device)).state_dict(), "another optimizer"),
        (reshaped, r"Q0 of parameter 2 with shape \[5\], got \[6\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_same(optimizer.state_dict(), before)


def test_a_parameter_steps_alike_in_a_batch_and_alone_and_the_generators_are_untouched(device):
    generators = [torch.get_rng_state] + [torch.cuda.get_rng_state] * (device == "cuda")
    before = [state() for state in generators]
    together = train(PSGDQuad(parameters(device), 0.1, damping=0.1), range(2))
    alone = train(PSGDQuad(parameters(device), 0.1, damping=0.1), range(2), idle=lambda t, i: i != 1)
    reseeded = train(PSGDQuad(parameters(device), 0.1, damping=0.1, seed=1), range(2), idle=lambda t, i: i != 1)
    assert relative_error(alone[1], together[1]) < 1e-6 < relative_error(reseeded[1], together[1])
    assert torch.equal(alone[0], parameters(device)[0])
    assert_same([state() for state in generators], before)


def test_groups_have_their_own_options_and_a_late_one_warms_up_its_own_momentum(device):
    first, second, _ = parameters(device)
    optimizer = PSGDQuad([first], lr=0.0)
    train(optimizer, range(2))
    optimizer.add_param_group({"params": [second], "lr": 0.1, "preconditioner_max_size": 1})
    train(optimizer, [2])
    assert torch.equal(first, parameters(device)[0])
    assert not torch.equal(second, parameters(device)[1])
    assert torch.equal(optimizer.state[second]["momentum"], second.grad)
    assert [optimizer.state[p]["Q0"].ndim for p in (first, second)] == [2, 1]
    assert [group["step"] for group in optimizer.param_groups] == [3, 3]


def test_strided_parameters_and_gradients(device):
    dense = parameters(device, shapes=[(3, 4, 2, 2)])
    last = [torch.nn.Parameter(dense[0].detach().to(memory_format=torch.channels_last))]
    train(PSGDQuad(dense), [0])
    last[0].grad = dense[0].grad.to(memory_format=torch.channels_last)
    PSGDQuad(last).step()
    assert torch.equal(last[0], dense[0])


def test_a_closure_gives_the_gradients_and_its_result_is_returned(device):
    (p,) = parameters(device, shapes=[(5,)])
    optimizer = PSGDQuad([p], 0.1)

    def closure():
        optimizer.zero_grad()
        loss = p.square().sum()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(4)]
    assert losses == sorted(set(losses), reverse=True)


def test_with_grad_scaler_beside_adamw(device):
    def run(scaler, factors):
        matrix, vector = parameters(device, shapes=[(4, 4), (4,)])
        optimizers = PSGDQuad([matrix], 0.1), torch.optim.AdamW([vector])
        for factor in factors:
            matrix.grad = vector.grad = None
            scaler.scale((matrix @ vector).square().sum() * factor).backward()
            with torch.autocast(device):  # A step inside autocast must not be narrowed by it.
                for optimizer in optimizers:
                    scaler.step(optimizer)
            scaler.update()
        return matrix, vector

    assert_same(
        run(torch.amp.GradScaler(device), [1, torch.inf, 1]), run(torch.amp.GradScaler(device, enabled=False), [1, 1])
    )


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.bfloat16, 1e36), (torch.float32, 1e-30)])
@pytest.mark.parametrize("scale", [1.0, None])
def test_extreme_gradients_follow_the_maths(dtype, size, scale):
    inputs = psgd_inputs([(40, 5)], 3, lambda t: size, preconditioner_init_scale=scale)
    assert compare.verify(one_case("psgd_quad", inputs, dtype)).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_zero_first_gradient_gives_a_finite_automatic_scale(device, dtype):
    params = parameters(device, dtype)
    for p in params:
        p.grad = torch.zeros_like(p)
    optimizer = PSGDQuad(params, preconditioner_init_scale=None, lr_preconditioner=0.0)
    optimizer.step()
    assert_same(params, parameters(device, dtype))
    assert optimizer.state[params[2]]["Q0"][0].item() == pytest.approx(31623, rel=4e-3)


@pytest.mark.parametrize(
    ("dtype", "sparse", "message"),
    [(torch.float16, False, "float16.*range"), (torch.complex64, False, "complex64"), (torch.float32, True, "sparse")],
)
def test_what_it_cannot_step_is_refused_before_any_state_changes(device, dtype, sparse, message):
    optimizer = PSGDQuad(parameters(device))
    params = train(optimizer, [0])
    bad = torch.nn.Parameter(torch.ones(3, dtype=dtype, device=device))
    bad.grad = torch.ones_like(bad).to_sparse() if sparse else torch.ones_like(bad)
    optimizer.add_param_group({"params": [bad]})
    before = saved([optimizer.state_dict(), params])
    with pytest.raises(TypeError, match=f"parameter 3: .*{message}"):
        optimizer.step()
    assert_same([optimizer.state_dict(), params], before)


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"momentum": 1}, {"grad_clip_max_amps": 2}, {"seed": 0.5}, {"betaL": None}]
)
def test_a_bad_option_is_named(device, option):
    for params, options in ((parameters(device), option), ([{"params": parameters(device), **option}], {})):
        with pytest.raises(ValueError, match=f"{next(iter(option))}: expected"):
            PSGDQuad(params, **options)


def _data_parallel(device):
    torch.manual_seed(torch.distributed.get_rank())  # The ranks' data and global generators differ.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 6).to(device))
    start = [p.detach().clone() for p in model.parameters()]
    optimizer = PSGDQuad(model.parameters(), damping=0.1, preconditioner_update_probability=0.7)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 6, device=device)).square().sum().backward()
        optimizer.step()
    return {"start": start, "end": [p.detach() for p in model.parameters()], "state": optimizer.state_dict()["state"]}


@pytest.mark.slow
def test_ddp_replicas_stay_identical(device):
    first, second = on_ranks(2, _data_parallel, device)
    assert_same(first, second)
    assert not torch.equal(first["start"][0], first["end"][0])


def test_no_step_waits_for_the_gpu(no_sync, monkeypatch):
    monkeypatch.setattr("torch_impl.psgd_quad.draws.BALANCE_PROBABILITY", 0.5)
    params = parameters("cuda", torch.bfloat16)
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer = PSGDQuad(params, preconditioner_init_scale=None, weight_decay=0.1)
    with no_sync():
        for _ in range(4):
            optimizer.step()
    assert all(p.isfinite().all() for p in params)


def _run(device, before=lambda model, optimizer: None, sign=1, group=(), **options):
    model, draw = torch.nn.Linear(4, 3, bias=False, device=device), Draw(0, "", torch.float32, device)
    model.weight.data.zero_()
    optimizer = PSGDQuad([{"params": model.parameters(), **dict(group)}], **options)
    before(model, optimizer)
    for _ in range(2):
        model.weight.grad = sign * draw.normal(3, 4)
        optimizer.step()
    return model.weight.detach(), optimizer


@pytest.mark.parametrize("scale", [None, 0.5])
def test_priming_by_distributed_checkpointing_changes_nothing(device, scale):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def prime(model, optimizer):
        saved = get_state_dict(model, optimizer)[1]
        assert "Q0" in saved["state"]["weight"]
        optimizer.load_state_dict(optimizer.state_dict())

    options = {"preconditioner_init_scale": scale}
    assert torch.equal(_run(device, prime, **options)[0], _run(device, **options)[0])


def test_a_warm_up_from_zero_is_no_priming(device):
    assert _run(device, lr=0.0)[1].state_dict()["state"][0]["step"] == 2


def test_maximize_is_the_negated_gradient(device):
    expected = _run(device, sign=-1, weight_decay=0.5)[0]
    assert torch.equal(_run(device, group={"maximize": True}, weight_decay=0.5)[0], expected)
    assert torch.equal(_run(device, maximize=True, weight_decay=0.5)[0], expected)


def test_a_misspelt_option_of_a_group_is_refused_and_other_keys_are_kept():
    p = torch.nn.Parameter(torch.ones(2))
    for key in ("weight_decy", "LR", "maximise", "momentun", "dampening", "learning_rate", "betal"):
        with pytest.raises(ValueError, match=f"{key}: PSGDQuad has no such option. Did you mean"):
            PSGDQuad([{"params": [p], key: 0.1}])
    own = dict.fromkeys(("name", "initial_lr", "max_lr", "max_momentum", "lr_scale", "weight_decay_scale"), 0.1)
    assert own.items() <= PSGDQuad([{"params": [p], **own}]).param_groups[0].items()


def test_hooks_may_remap_the_state_and_see_it_whole(device):
    optimizer, seen = _run(device)[1], []
    saved, state = optimizer.state_dict(), dict(*optimizer.state.values())
    optimizer.state.clear()
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda x: seen.append(dict(*x.state.values())))
    optimizer.load_state_dict({"wrapped": saved})
    torch.testing.assert_close(seen, [state], rtol=0, atol=0)
