"""Plant the faults that ports really have in small models, and count those that `verify_model` lays to their module.

python -m benchmarks.model_faults [--dtype bf16|fp32] [PATTERN]
"""

import argparse
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import compare
from compare.harness.device import choose_device

from .small_models import small_batch, small_model

Plant = Callable[[Any], object]
ATTENTION, MLP, NORM = "model.layers.1.self_attn", "model.layers.1.mlp", "model.layers.1.input_layernorm"
LAYER, ROPE, ROUTER, EXPERTS = "model.layers.1", "model.rotary_emb", f"{MLP}.gate", f"{MLP}.experts"


class Fault(NamedTuple):
    family: str
    module: str  # the one at fault, which `plant` gets
    plant: Plant
    backward: bool = False


def setting(name: str, change: Callable[[Any], object]) -> Plant:
    return lambda module: setattr(module, name, change(getattr(module, name)))


def with_forward(forward: Callable[..., object]) -> Plant:
    return lambda module: setattr(module, "forward", forward.__get__(module))


def returning(change: Callable[[Any], object]) -> Plant:
    return lambda module: module.register_forward_hook(lambda module, args, returned: change(returned))


def getting(name: str, change: Callable[[Any], object]) -> Plant:
    def hook(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {name: change(kwargs[name])}

    return lambda module: module.register_forward_pre_hook(hook, with_kwargs=True)


def in_weight(name: str, change: Callable[[Tensor], Tensor]) -> Plant:
    return lambda module: setattr(module, name, nn.Parameter(change(getattr(module, name).detach()).clone()))


def norm(scale: Callable[[Tensor, float], Tensor]) -> Plant:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.weight * (x.float() * scale(x.float(), self.variance_epsilon)).to(x.dtype)

    return with_forward(forward)


def rope(angles: Callable[[Tensor, Tensor], Tensor]) -> Plant:
    def forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        turned = angles(position_ids[..., None].float(), self.inv_freq)
        return turned.cos().to(x.dtype), turned.sin().to(x.dtype)

    return with_forward(forward)


def attention(
    repeat: Callable[[Tensor], Tensor] = lambda x: x.repeat_interleave(2, 1),
    turn: Callable[[Tensor], Tensor] = lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1),
    on_scores: Callable[[Tensor], Tensor] = lambda x: x,
    merge: Callable[[Tensor], Tensor] = lambda x: x.transpose(1, 2),
    on_keys: Callable[[Tensor], Tensor] = lambda x: x,
) -> Plant:
    """With no argument, this is Llama's attention."""

    def forward(self: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, **rest: Any) -> Any:
        q, k, v = (
            x(hidden_states).unflatten(-1, (-1, 16)).transpose(1, 2) for x in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = (x[:, None] for x in position_embeddings)
        q, k = (x * cos + turn(x) * sin for x in (q, on_keys(k)))
        weights = (on_scores(q @ repeat(k).mT * self.scaling) + attention_mask).softmax(-1, dtype=torch.float32)
        return self.o_proj(merge(weights.to(v.dtype) @ repeat(v)).reshape(hidden_states.shape)), None

    return with_forward(forward)


def layer(join: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Plant:
    """`join` gets the layer's input, its norm, and the attention's result."""

    def forward(self: Any, hidden_states: Tensor, **rest: Any) -> Tensor:
        normed = self.input_layernorm(hidden_states)
        x = join(hidden_states, normed, self.self_attn(hidden_states=normed, **rest)[0])
        return x + self.mlp(self.post_attention_layernorm(x))

    return with_forward(forward)


def loss(function: Callable[[Tensor, Tensor], Tensor]) -> Plant:
    return lambda model: setattr(
        model, "loss_function", lambda logits, labels, **rest: function(logits.float(), labels)
    )


def with_gradient(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def same(x: Tensor) -> Tensor:
        if x.requires_grad:
            (x := x.clone()).register_hook(change)
        return x

    return same


def _shifted(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def _sigmoid_router(self: Any, x: Tensor) -> Any:
    weights, ids = (logits := F.linear(x, self.weight)).float().sigmoid().topk(self.top_k)
    return logits, weights / weights.sum(-1, keepdim=True), ids


def _one_less_norm_gradient(self: Any, x: Tensor) -> Tensor:
    scale = (x.float().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
    return self.weight * (x * scale.detach()).to(x.dtype)


def _interleaved(x: Tensor) -> Tensor:
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def _last_two_heads_swapped(x: Tensor) -> Tensor:
    return x.unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1)


FAULTS: dict[str, Fault] = {
    # Norms
    "eps of 1e-5 for 1e-6": Fault("llama", NORM, setting("variance_epsilon", lambda eps: 1e-5)),
    "eps outside the root": Fault("llama", NORM, norm(lambda x, eps: 1 / (x.square().mean(-1, True).sqrt() + eps))),
    "a norm that divides by n - 1": Fault(
        "llama", NORM, norm(lambda x, eps: (x.square().sum(-1, True) / 63 + eps).rsqrt())
    ),
    "a variance for a mean square": Fault("llama", NORM, norm(lambda x, eps: (x.var(-1, False, True) + eps).rsqrt())),
    "Gemma's norm without its 1": Fault("gemma3_text", NORM, with_forward(lambda self, x: self._norm(x) * self.weight)),
    "a key's norm with another eps": Fault(
        "qwen3", f"{ATTENTION}.k_norm", setting("variance_epsilon", lambda eps: 1e-5)
    ),
    "LayerNorm's eps of 1e-6": Fault("gpt2", "transformer.h.1.ln_2", setting("eps", lambda eps: 1e-6)),
    # Positions
    "another base": Fault("llama", ROPE, setting("inv_freq", lambda x: x**1.1)),
    "frequencies rounded to bf16": Fault("llama", ROPE, setting("inv_freq", lambda x: x.bfloat16().float())),
    "frequencies held in bf16": Fault("llama", ROPE, setting("inv_freq", Tensor.bfloat16)),
    "angles in bf16": Fault("llama", ROPE, rope(lambda at, f: (at * f).bfloat16().float().repeat(1, 1, 2))),
    "angles interleaved": Fault("llama", ROPE, rope(lambda at, f: (at * f).repeat_interleave(2, -1))),
    "positions from 1": Fault("llama", ROPE, rope(lambda at, f: ((at + 1) * f).repeat(1, 1, 2))),
    "YaRN's factor twice": Fault("llama", ROPE, setting("attention_scaling", lambda x: 1.02)),
    # Attention
    "a scale 3% high": Fault("llama", ATTENTION, setting("scaling", lambda x: 1.03 * x)),
    "a scale from the model's width": Fault("llama", ATTENTION, setting("scaling", lambda x: 64**-0.5)),
    "key heads tiled": Fault("llama", ATTENTION, attention(repeat=lambda x: x.repeat(1, 2, 1, 1))),
    "pairs rotated for halves": Fault("llama", ATTENTION, attention(turn=_interleaved)),
    "the rotation's sign": Fault(
        "llama", ATTENTION, attention(turn=lambda x: torch.cat([x[..., 8:], -x[..., :8]], -1))
    ),
    "heads merged without a transpose": Fault("llama", ATTENTION, attention(merge=lambda x: x)),
    "a softcap that is not there": Fault("llama", ATTENTION, attention(on_scores=lambda x: 0.2 * (x / 0.2).tanh())),
    "a softmax in base 2": Fault("llama", ATTENTION, attention(on_scores=lambda x: x * math.log(2))),
    "no causal mask": Fault("llama", ATTENTION, getting("attention_mask", torch.zeros_like)),
    "a mask that shows the next token": Fault("llama", ATTENTION, getting("attention_mask", lambda x: x.triu(2))),
    "a window that is one too short": Fault("mistral", "model", lambda m: setattr(m.config, "sliding_window", 11)),
    "scores not scaled": Fault("gpt2", "transformer.h.1.attn", setting("scaling", lambda x: 1.0)),
    # The MLP
    "GELU for SiLU": Fault("llama", f"{MLP}.act_fn", with_forward(lambda self, x: F.gelu(x))),
    "erf for the tanh GELU": Fault("gpt2", "transformer.h.1.mlp.act", with_forward(lambda self, x: F.gelu(x))),
    "a quick GELU": Fault(
        "gpt_neox", "gpt_neox.layers.1.mlp.act", with_forward(lambda s, x: x * (1.702 * x).sigmoid())
    ),
    "gate and up swapped": Fault(
        "llama", MLP, with_forward(lambda s, x: s.down_proj(s.act_fn(s.up_proj(x)) * s.gate_proj(x)))
    ),
    "a bias left out": Fault("qwen2", f"{ATTENTION}.v_proj", with_forward(lambda self, x: F.linear(x, self.weight))),
    # A parent's own code
    "the residual after the norm": Fault("llama", LAYER, layer(lambda x, normed, y: normed + y)),
    "no residual": Fault("llama", LAYER, layer(lambda x, normed, y: y)),
    "a branch scaled by 0.98": Fault("llama", LAYER, layer(lambda x, normed, y: x + 0.98 * y)),
    "a serial block for a parallel one": Fault(
        "gpt_neox", "gpt_neox.layers.1", setting("use_parallel_residual", lambda x: False)
    ),
    "embeddings not scaled": Fault("gemma3_text", "model.embed_tokens", setting("embed_scale", torch.ones_like)),
    "a softcap on the logits": Fault("gemma3_text", "", lambda m: setattr(m.config, "final_logit_softcapping", 3.0)),
    "labels not shifted": Fault("llama", "", loss(lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()))),
    "a mean over all tokens": Fault("llama", "", loss(lambda x, y: _shifted(x, y, reduction="sum") / y.numel())),
    # Experts
    "weights not renormalised": Fault("qwen3_moe", ROUTER, setting("norm_topk_prob", lambda x: not x)),
    "a sigmoid router": Fault("mixtral", ROUTER, with_forward(_sigmoid_router)),
    "the routed factor left out": Fault("deepseek_v3", ROUTER, setting("routed_scaling_factor", lambda x: 1.0)),
    "no limit on the groups": Fault("deepseek_v3", ROUTER, setting("topk_group", lambda x: 2)),
    "an expert named twice": Fault("mixtral", ROUTER, returning(lambda y: (*y[:2], y[2][:, [0, 0]]))),
    "a token dropped": Fault("mixtral", EXPERTS, returning(lambda y: F.pad(y[:-1], (0, 0, 0, 1)))),
    # Weights
    "a square weight transposed": Fault("llama", f"{ATTENTION}.o_proj", in_weight("weight", Tensor.t)),
    "two heads' rows swapped": Fault("llama", f"{ATTENTION}.q_proj", in_weight("weight", _last_two_heads_swapped)),
    "a norm's weight not loaded": Fault("llama", "model.norm", in_weight("weight", torch.ones_like)),
    "a head that is not tied": Fault("gpt2", "lm_head", in_weight("weight", lambda x: 0.02 * torch.randn_like(x))),
    "the halves of a fused weight swapped": Fault(
        "mixtral", EXPERTS, in_weight("gate_up_proj", lambda x: x.roll(96, 1))
    ),
    "a convolution's taps reversed": Fault(
        "lfm2", "model.layers.0.conv.conv", in_weight("weight", lambda x: x.flip(-1))
    ),
    # The backward alone
    "a norm's scale taken for a constant": Fault("llama", NORM, with_forward(_one_less_norm_gradient), True),
    "a gradient 2% high": Fault("llama", f"{MLP}.act_fn", returning(with_gradient(lambda g: 1.02 * g)), True),
    "the last token's gradient lost": Fault(
        "llama", MLP, returning(with_gradient(lambda g: F.pad(g[:, :-2], (0, 0, 0, 2)))), True
    ),
    "keys detached": Fault("llama", ATTENTION, attention(on_keys=Tensor.detach), True),
    "a result detached": Fault("llama", MLP, returning(Tensor.detach), True),
    "the router's weights detached": Fault("mixtral", ROUTER, returning(lambda y: (y[0], y[1].detach(), y[2])), True),
}


def judged(fault: Fault, dtype: torch.dtype, device: str = "cpu") -> compare.Report:
    reference, tokens = small_model(fault.family, dtype, use_cache=False).to(device), small_batch().to(device)
    model = copy.deepcopy(reference)
    fault.plant(model.get_submodule(fault.module))
    return compare.verify_model(model, reference, (tokens,), {"labels": tokens}, backward=fault.backward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16")
    asked, device, right = parser.parse_args(), choose_device("auto"), 0
    faults = {name: fault for name, fault in FAULTS.items() if asked.pattern in name}
    for name, fault in faults.items():
        report = judged(fault, torch.bfloat16 if asked.dtype == "bf16" else torch.float32, device)
        right += report.first_bad == fault.module
        blamed = list(dict.fromkeys(f"{row.case} ({row.check})" for row in report.failures))
        verdict = "right" if report.first_bad == fault.module else "WRONG"
        print(f"{verdict}: {name}: {', '.join(blamed) or 'nothing failed'}, in {report.seconds:.0f} s", flush=True)
    print(f"{right} of {len(faults)} faults were laid to their module")


if __name__ == "__main__":
    main()
