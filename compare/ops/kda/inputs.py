"""KDA inputs in the regimes that have broken real kernels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...declare import Draw, Inputs
from ..naming import FP32


@dataclass(frozen=True)
class KdaInputs:
    """Calling it with a Draw gives the arguments of `chunk_kda` and `fused_recurrent_kda`.

    Regimes with the norm, the gate and beta's sigmoid inside the kernel:
        model       Kimi-Linear's softplus gate
        bounded     Kimi K3's gate, bounded at -5
        forgetful   the same, with a log decay of about -2.5, so that the state holds only the last few tokens
        spike       a slow gate bounded at -100, which one token of the last head saturates in its last channels
        saturated   the same bound, with exp(A_log) at and past the end of fp32: the gate's true gradients are zero
        repeated    nearly identical keys, beta near 1 and slow decay: an inverse by repeated squaring fails here
        lasting     the same, with a log decay of about -1e-4: the initial state lasts for thousands of tokens
        expanding   as repeated, but beta comes as it is, from 3 to 6: the inverse soon outgrows fp16
        decay5      a constant log decay of -5: the gate's gradient is small beside the terms that could form it
        bend        a slow softplus gate whose inputs lie about 0, where a fit to softplus errs most
        steep       gates 100 times the usual: any exponent that can be positive overflows
    Regimes that hand over finished values:
        plain       unit keys and a log-sigmoid gate in fp32
        unnormed    keys of varying length, short enough to be stable
        unstable    standard normal keys, on which the recurrence itself grows by orders of magnitude
    """

    regime: str
    T: int
    H: int
    K: int
    V: int
    B: int = 1
    group: int = 1
    lengths: Sequence[int] | None = None  # packed into T; any tokens left over are in no sequence
    state: bool = True  # take an initial state, and return the final one
    v_first: bool = False
    negative: bool = False  # beta up to 2
    bare_gate: bool = False  # leave out dt_bias, and A_log too if the gate is bounded
    scale: float | None = None
    fresh: Sequence[int] = ()  # the sequences for which `has_initial_state` is False

    def __call__(self, draw: Draw) -> Inputs:
        HV = self.H * self.group
        keys, gates = (self.B, self.T, self.H, self.K), (self.B, self.T, HV, self.K)
        inputs: Inputs = {"q": draw.normal(*keys), "k": draw.normal(*keys), "v": draw.normal(*gates[:3], self.V)}
        finished = self.regime in ("plain", "unnormed", "unstable")
        inputs |= self._finished(draw, inputs, gates) if finished else self._raw(draw, inputs, gates)
        if self.lengths is not None:
            bounds = [0, *itertools.accumulate(self.lengths)]
            inputs["cu_seqlens"] = torch.tensor(bounds, dtype=torch.int32 if self.v_first else torch.int64)
        if self.state:
            shape = (self.V, self.K) if self.v_first else (self.K, self.V)
            N = self.B if self.lengths is None else len(self.lengths)
            inputs |= {"initial_state": draw.normal(N, HV, *shape, std=0.5, dtype=FP32), "output_final_state": True}
            if self.fresh:
                inputs["has_initial_state"] = torch.tensor([n not in self.fresh for n in range(N)])
        options = {"state_v_first": self.v_first, "allow_neg_eigval": self.negative, "scale": self.scale}
        return inputs | {name: value for name, value in options.items() if value}

    def _finished(self, draw: Draw, inputs: Inputs, gates: tuple[int, ...]) -> Inputs:
        g_dtype = FP32 if math.prod(gates) < 2**30 else draw.dtype
        made = {
            "g": torch.nn.functional.softplus(draw.normal(*gates, dtype=g_dtype)).mul_(-0.1),
            "beta": draw.uniform(*gates[:3]),
        }
        for name in "qk":
            x = inputs[name]
            if self.regime == "plain":
                x /= x.norm(dim=-1, keepdim=True)
            elif self.regime == "unnormed":
                x *= draw.uniform(*x.shape[:3], 1, low=0.3, high=1.1) / math.sqrt(self.K)
        return made

    def _raw(self, draw: Draw, inputs: Inputs, gates: tuple[int, ...]) -> Inputs:
        HV = gates[2]
        made: Inputs = {
            "g": draw.normal(*gates),
            "beta": draw.normal(*gates[:3]),
            "A_log": draw.uniform(HV, low=1, high=16, dtype=FP32).log(),
            "dt_bias": draw.uniform(HV * self.K, low=-6.9, high=-2.3, dtype=FP32),
        }
        if self.regime in ("bounded", "forgetful"):
            made |= {
                "A_log": made["A_log"] / 4 - 0.4,
                "dt_bias": made["dt_bias"] + (2 if self.regime == "bounded" else 4.6),
                "lower_bound": -5.0,
                "safe_gate": True,
            }
        elif self.regime == "spike":
            made["g"][:, 1, -1, -4:] += 200
            made |= {"A_log": made["A_log"] / 4 - 0.4, "dt_bias": made["dt_bias"] - 6, "lower_bound": -100.0}
        elif self.regime == "saturated":
            made["A_log"] = torch.linspace(87.5, 89, HV, device=made["A_log"].device)
            made |= {"dt_bias": made["dt_bias"] / 3, "lower_bound": -100.0}
        elif self.regime in ("repeated", "lasting", "expanding"):
            made["k"] = draw.normal(self.B, 1, self.H, self.K) + 0.02 * inputs["k"]
            made["beta"] = draw.uniform(*gates[:3], low=3, high=6)
            made |= self._constant_gate(draw.uniform(*gates, low=-4.6, high=-3.5), made)  # log decay -0.03 to -0.01
            if self.regime == "lasting":
                made["dt_bias"] -= 5
        elif self.regime == "decay5":
            made |= self._constant_gate(torch.full_like(made["g"], 5.0), made)
        elif self.regime == "bend":
            made |= {"A_log": made["A_log"] - 4, "dt_bias": made["dt_bias"] / 8 + 0.6}
        elif self.regime == "steep":
            made["A_log"] += math.log(100)
        elif self.regime != "model":
            raise ValueError(f"unknown regime {self.regime!r}")
        if self.bare_gate:
            made["g"] -= 3
            made = {
                name: x for name, x in made.items() if name != "dt_bias" and (name, self.regime) != ("A_log", "bounded")
            }
        flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
        return made | dict.fromkeys(flags[:2] if self.regime == "expanding" else flags, True)

    @staticmethod
    def _constant_gate(g: torch.Tensor, made: Inputs) -> Inputs:
        """The log decay is then -softplus(g)."""
        return {"g": g, "A_log": torch.zeros_like(made["A_log"]), "dt_bias": torch.zeros_like(made["dt_bias"])}


@dataclass(frozen=True)
class LargeState:
    """fp16 tokens, with an fp32 state past fp16's range. Every true result fits its own dtype."""

    tokens: KdaInputs

    def __call__(self, draw: Draw) -> Inputs:
        x = self.tokens(draw)
        x |= {name: x[name].half() for name in ("q", "k", "v", "g", "beta")}
        return x | {"initial_state": x["initial_state"] * 2**17, "scale": 2**-6}

    def tiny_cotangents(self) -> dict[str, torch.Tensor]:
        """The state's gradient then lies among fp16's subnormals."""
        x, draw = self.tokens, Draw(0, "cotangents", FP32, "cpu")
        return {
            "o": draw.normal(x.B, x.T, x.H * x.group, x.V, std=2**-14),
            "final_state": draw.normal(x.B, x.H * x.group, x.K, x.V, std=2**-22),
        }
