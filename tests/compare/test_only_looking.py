"""`capture` and `watch` change nothing that a model, its copies or its saved file do."""

import contextlib
import copy
import io
import pickle

import own_op
import pytest
import torch
from helpers import python
from torch import nn
from torch.autograd import forward_ad

import compare

pytestmark = pytest.mark.filterwarnings("error:.*not finite", "ignore::DeprecationWarning", "ignore::FutureWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.first(x).tanh() * self.second(x) + x.sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(x + self.block(x))


def make_net():
    torch.manual_seed(0)
    return Net(), torch.randn(3, 4)


@contextlib.contextmanager
def captured(model, folder):
    for module in (model, model.block):
        module.forward = compare.capture(module.forward, folder / "nan.pt")
    yield
    assert model.forward.saved is None


@contextlib.contextmanager
def watched(model, folder):
    with compare.watch(model, folder, torch.optim.SGD(model.parameters()), every_module=True) as watch:
        yield
    assert watch.found is None


both_tools = pytest.mark.parametrize("tool", [captured, watched])


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"compare.dumps" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "average": torch.optim.swa_utils.AveragedModel,
}


@both_tools
@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_has_its_own_weights_and_is_not_looked_at(tool, make_copy, tmp_path, capsys):
    model, x = make_net()
    expected = model(x)
    with tool(model, tmp_path):
        model(x).sum().backward()
        twin = make_copy(model)
        model.block.first.weight.data.add_(1)
        assert torch.equal(twin(x), expected) and not torch.equal(model(x), expected)
        twin(x * torch.nan).sum().backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err


def test_a_watched_model_and_optimizer_are_pickled_byte_for_byte_as_before(tmp_path):
    model, x = make_net()
    optimizer = torch.optim.Adam(model.parameters())

    def saved():
        torch.save((model, optimizer), file := io.BytesIO())
        return file.getvalue()

    before, torch_call = saved(), nn.Module.__call__
    with compare.watch(model, tmp_path, optimizer):
        model(x)
        assert saved() == before
    assert nn.Module.__call__ is torch_call


def dual_number(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def per_sample_gradients(model, x):
    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row).sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def exported(model, x, strict):
    program = torch.export.export(model, (x,), strict=strict)
    return program.module()(x), [hash(str(node.target)) for node in program.graph.nodes if node.op == "call_function"]


def with_fake_tensors(model, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return list(model(mode.from_tensor(x)).shape)


def second_derivative(model, x):
    (first,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), [x, model.block.first.weight])


def with_torchscript(how, *arguments):
    if not hasattr(torch.jit, how):
        pytest.skip(f"this version of torch has no jit.{how}")
    return getattr(torch.jit, how)(*arguments)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


USES = {
    "gradients": lambda model, x: torch.autograd.grad(model(x.requires_grad_()).sum(), [x, *model.parameters()]),
    "second derivative": second_derivative,
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "hessian": lambda model, x: torch.func.hessian(model)(x),
    "per-sample gradients": per_sample_gradients,
    "batched backward": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "dual number": dual_number,
    "export": lambda model, x: exported(model, x, strict=False),
    "strict export": lambda model, x: exported(model, x, strict=True),
    "fx": lambda model, x: (traced := torch.fx.symbolic_trace(model))(x) + len(traced.graph.nodes),
    "make_fx": lambda model, x: len(torch.fx.experimental.proxy_tensor.make_fx(model)(x).graph.nodes),
    "jit.trace": lambda model, x: with_torchscript("trace", model, x)(x),
    "fake tensors": with_fake_tensors,
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
    "a compiled model": lambda model, x: compiled(model)(x),
    "jit.script": lambda model, x: with_torchscript("script", model)(x),
    "a whole compiled function": lambda model, x: compiled(lambda x: model(x).sum())(x),
    "a compiled transform": lambda model, x: compiled(torch.func.vmap(lambda row: model(row)))(x),
}


@both_tools
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_every_use_gives_the_same_bits(tool, use, tmp_path, capsys):
    expected = use(*make_net())
    model, x = make_net()
    with tool(model, tmp_path):
        torch.testing.assert_close(use(model, x), expected, rtol=0, atol=0)
    assert not list(tmp_path.iterdir()) and "kerntwin" not in capsys.readouterr().err


def test_a_captured_function_gets_the_callers_own_objects(tmp_path):
    def remember(x, history):
        history.append(2 * history[0])
        return x.mul_(3)

    leaf = torch.ones(2, requires_grad=True)
    x, history = leaf * 1, [leaf]
    compare.capture(remember, tmp_path / "nan.pt")(x, history)
    assert torch.autograd.grad((x + history[1]).sum(), leaf)[0].tolist() == [5, 5]


def test_a_captured_function_compiles_as_an_attribute_and_as_a_method(tmp_path):
    class Layer(nn.Module):
        def forward(self, x):
            return self.activation(x) + 1

    Layer.forward = compare.capture(Layer.forward, tmp_path / "forward.pt")
    layer, x = Layer(), torch.arange(4.0)
    layer.activation = compare.capture(own_op.naive_softmax, tmp_path / "softmax.pt")
    assert torch.equal(compiled(lambda x: layer(x))(x), layer(x))
    with pytest.warns(UserWarning, match="not finite"):
        compiled(layer)(100 * x)
    assert layer.activation.saved and layer.forward.saved


def test_a_model_that_holds_a_captured_function_or_class_loads_without_kerntwin(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    monkeypatch.setattr(nn.Tanh, "forward", compare.capture(nn.Tanh.forward, tmp_path / "tanh.pt"))
    model.activation = compare.capture(nn.functional.relu, tmp_path / "relu.pt")
    model.first = compare.capture(model[0], tmp_path / "first.pt")
    twin = copy.deepcopy(model)
    assert twin.activation is model.activation and twin.first is twin[0]
    torch.save(model, tmp_path / "model.pt")
    program = "import sys, torch; m = torch.load(sys.argv[1], weights_only=False); m.activation(m(torch.ones(2)))"
    result = python("-c", f"{program}; assert m.first is m[0] and 'compare' not in sys.modules", tmp_path / "model.pt")
    assert result.returncode == 0, result.stderr
    with pytest.warns(UserWarning, match="tanh.pt"):
        model[1](torch.tensor(torch.nan))

    monkeypatch.setattr(own_op, "softplus", compare.capture(own_op.softplus, tmp_path / "softplus.pt"))
    assert pickle.loads(pickle.dumps(own_op.softplus)) is own_op.softplus
