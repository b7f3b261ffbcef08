"""`moe_lora`."""

import functools

import jax_ref
import torch_impl
from torch_impl.moe_lora.operands import Operands
from torch_impl.moe_lora.paths import PATHS, fastest, forcing

from ...declare import Groups, Op, Stages
from . import plain
from .bench import BENCHMARKS
from .cases import CASES
from .replay import REPLAY
from .sharding import SHARDINGS
from .shards import WEIGHTS
from .space import SPACE


def _gradients(*projections: str) -> tuple[str, ...]:
    return tuple(f"d{name}" for name in WEIGHTS if name.startswith(projections))


MOE_LORA = Op(
    name="moe_lora",
    summary="A mixture of experts with LoRA on gate, up and down, and its backward",
    kernel=torch_impl.moe_lora,
    reference=jax_ref.moe_lora,
    axes={
        **WEIGHTS,
        **dict.fromkeys(("input_data", "y"), ("token", "hidden")),
        **dict.fromkeys(("expert_ids", "weights"), ("token", "slot")),
        **dict.fromkeys(("gate", "up", "hidden", "dgate", "dup", "dhidden"), ("token", "slot", "intermediate")),
        **dict.fromkeys(("down", "dslots"), ("token", "slot", "hidden")),
    },
    differentiable=("input_data", "weights", *WEIGHTS),
    not_widened=tuple(WEIGHTS),
    tile={"token": 1},  # Neighbouring tokens go to different experts.
    stages=Stages(
        order={"gate": ("gate",), "up": ("up",), "activation": ("hidden",), "down": ("down",), "combine": ("y",)},
        reference=jax_ref.moe_lora_stages,
        trace=torch_impl.moe_lora_stages,
        backward={
            "down backward": ("dhidden",),
            "activation backward": ("dgate", "dup", "dweights"),
            "down's weights": _gradients("down"),
            "gate and up backward": ("dslots",),
            "gate's and up's weights": _gradients("gate", "up"),
            "sum over slots": ("dinput_data",),
        },
    ),
    groups=Groups("expert", labels="expert_ids", axis="expert"),
    configs={name: functools.partial(forcing, name) for name in PATHS},
    path=lambda inputs: fastest(Operands(*(inputs[name] for name in Operands._fields))),
    replay=REPLAY,
    own_kernel=True,
    fully_marked=True,
    backward_optional=True,  # Other people's inference kernels are judged against this op too.
    plain=plain.moe_lora,
    benchmarks=BENCHMARKS,
    cases=(*CASES, *SPACE.cases()),
    space=SPACE,
    sharding=SHARDINGS,
)
