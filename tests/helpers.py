"""What several test files need."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import compare
from compare.ops import OPS

ROOT = Path(__file__).parent.parent


def to_numpy(inputs):
    """Arguments for a reference, by a route that does not use the bridge."""

    def one(x):
        if not isinstance(x, torch.Tensor):
            return x
        return (x.detach().double() if x.is_floating_point() else x).cpu().numpy()

    return {name: one(x) for name, x in inputs.items()} if isinstance(inputs, dict) else one(inputs)


def relative_error(got, truth):
    got, truth = np.asarray(to_numpy(got)), np.asarray(to_numpy(truth))
    assert got.shape == truth.shape
    error = np.linalg.norm(got - truth) / max(np.linalg.norm(truth), 1e-300)
    return np.inf if np.isnan(error) else error  # Python's max would pass over a NaN.


def names(launched):
    """The source files of the CUDA kernels that the fixture `launched` has seen."""
    return [call.args[0].kernel.source.stem for call in launched]


def on(device, inputs):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


def one_case(op, draw, dtype=torch.float32, checks=(), **options):
    """A built-in op with one case of our own."""
    return dataclasses.replace(OPS[op], cases=[compare.Case("case", draw, dtype, checks=checks, **options)])


def failed(report, check=None):
    return {row.tensor for row in report.failures if check in (None, row.check)}


def python(*args, cwd=ROOT, **env):
    """Run Python in a process of its own. A variable set to None is removed."""
    merged = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | env
    merged = {name: value for name, value in merged.items() if value is not None}
    return subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=merged, capture_output=True, text=True, timeout=1200
    )


def judged(kernel, reference, draw, dtype=torch.bfloat16, differentiable=(), seed=0, fields=None, **case):
    """The report on one case of a new op, without the further checks. `fields` are more of the op's."""
    cases = [compare.Case("case", draw, dtype, **{"checks": ()} | case)]
    op = compare.Op("op", kernel, reference, cases, differentiable=differentiable, **fields or {})
    return compare.verify(op, seed=seed)


def fused(function, dtype=torch.bfloat16):
    """As an honest fused kernel: it computes in fp32, and rounds its result."""
    return lambda *inputs: function(*(x.float() if x.is_floating_point() else x for x in inputs)).to(dtype)
