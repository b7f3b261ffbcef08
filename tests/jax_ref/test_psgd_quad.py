import json

import numpy as np
import pytest
from helpers import ROOT, relative_error
from safetensors import safe_open

from jax_ref import PSGDDraws, PSGDOptions, psgd_quad_init, psgd_quad_step


@pytest.mark.parametrize("run", ["default", "clipped", "momentum_last"])
def test_it_reproduces_upstreams_recorded_runs(run):
    with safe_open(ROOT / "tests/data/psgd_quad_upstream.safetensors", "np") as file:
        about, data = json.loads(file.metadata()[run]), {key: file.get_tensor(key) for key in file.keys()}
    about["options"]["lr"] = about["options"].pop("lr_params")
    about["options"].pop("preconditioner_update_probability", None)  # Its coins are recorded.
    options, count = PSGDOptions(**about["options"]), about["params"]
    params = [data[f"{run}/init/p{i}"] for i in range(count)]
    states = psgd_quad_init(params, options, [data[f"{run}/step0/p{i}/grad"] for i in range(count)])
    for i, (p, state) in enumerate(zip(params, states, strict=True)):
        for t in range(6):
            at = {key.split("/")[-1]: x for key, x in data.items() if key.startswith(f"{run}/step{t}/p{i}/")}
            unused = [np.ones((32, len(Q))) if Q.ndim == 2 else None for Q in state.Q]
            probes = tuple(at.get(f"probe{axis}", x) for axis, x in enumerate(unused))
            draws = PSGDDraws(about["update"][t], about["balance"][t], at.get("noise", np.zeros(p.shape)), probes)
            p, state = psgd_quad_step(p, at["grad"], state, draws, options)
            ours = {"param": p, "momentum": state.momentum}
            ours |= {f"{kind}{axis}": x for kind in "QL" for axis, x in enumerate(getattr(state, kind))}
            assert set(ours) - set(at) <= {"momentum"}
            for name in set(ours) & set(at):
                assert relative_error(np.squeeze(np.asarray(ours[name])), np.squeeze(at[name])) < 1e-12, (t, i, name)


def test_a_scalar_in_closed_form():
    """G = 2 gives A = 4, c = 1, L = 5, h = 0.01 and Q = 0.97^2, so U = 2 * 0.97^4."""
    options, p = PSGDOptions(lr=0.5, weight_decay=0.2), np.array(3.0)
    draws = PSGDDraws(True, False, np.zeros(1), (None,))
    p, state = psgd_quad_step(p, np.array(2.0), psgd_quad_init([p], options)[0], draws, options)
    np.testing.assert_allclose([state.L[0], state.Q[0], p], [5, 0.97**2, 3 * 0.9 - 0.97**4], 1e-14)
