"""An optimizer's reference, run over one parameter's training: exactly, and with noise where its jaxpr shows rounding.

Each step starts from the parameter that the optimizer really had, and from the reference's own state.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from ..declare.optimizer import Options
from .allowance import TIE_ROOM
from .bridge import in_fp64_on
from .noise import SINGLE
from .reference import Arrays, current, epoch
from .traced.program import Dtypes, Program
from .traced.rounding import TIE_GAIN, Level

DRAWS = 16
UPDATE = "update"  # the parameter's change; every other result is a tensor of the state
_COMPILED_KEPT = 64
Factory = Callable[..., Any]  # from the options to (init, update)


class Given(NamedTuple):
    """What one step of one parameter gets."""

    before: Tensor
    grad: Tensor
    options: Options


@contextlib.contextmanager
def _tracing(factory: Factory) -> Iterator[None]:
    """The tensors are small, and a GPU would only be slower."""
    with in_fp64_on("cpu"), current(getattr(factory, "func", factory)):
        yield


def _made(factory: Factory, options: Options, dtype: torch.dtype) -> tuple[Any, Any]:
    takes_eps = "machine_eps" in inspect.signature(factory).parameters
    made = factory(**options, **({"machine_eps": torch.finfo(dtype).eps} if takes_eps else {}))
    return (made.init, made.update) if hasattr(made, "init") else made


def _named(state: Any) -> Arrays:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return {f"state.{jax.tree_util.keystr(path, simple=True, separator='.')}": x for path, x in leaves}


def _wide(x: Any) -> np.ndarray:
    x = x.double().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x)
    return x.astype(np.float64) if jax.numpy.issubdtype(x.dtype, np.floating) else x


class _Step:
    """The reference's step for one shape and dtype. Float options are its arguments, so that they cost no compiling."""

    def __init__(self, factory: Factory, options: Options, like: Tensor, fixed: frozenset[str]) -> None:
        self._fixed, zeros = fixed, np.zeros(like.shape)
        start = _made(factory, options, like.dtype)[0](zeros)
        names, tree = list(_named(start)), jax.tree.structure(start)

        def step(arrays: Arrays, cotangents: Arrays, floats: Options) -> Arrays:
            given = {n: jax.tree.map(lambda new, old: old if new is None else new, x, options[n], is_leaf=_is_none)
                     for n, x in floats.items()}  # fmt: skip
            state = jax.tree.unflatten(tree, [arrays[name] for name in names])
            update, state = _made(factory, options | given, like.dtype)[1](arrays["grad"], state, arrays["param"])
            return {"param": arrays["param"] + update, **_named(state)}

        def dtype_of(x: np.ndarray) -> torch.dtype:  # Counters are kept in fp32 at least.
            return torch.int64 if x.dtype.kind != "f" else like.dtype if x.ndim or not like.ndim else torch.float32

        arrays = {"param": zeros, "grad": zeros} | {name: _wide(x) for name, x in _named(start).items()}
        dtypes = tuple((name, dtype_of(x)) for name, x in arrays.items())
        self.program = Program(step, Dtypes(dtypes, dtypes), arrays, {}, self.floats(options))

    def floats(self, options: Options) -> Options:
        free = {name: x for name, x in options.items() if name not in self._fixed}
        return jax.tree.map(lambda x: np.float64(x) if isinstance(x, float) else None, free)


def _is_none(x: Any) -> bool:
    return x is None


_steps: dict[Any, _Step] = {}


def _step_for(factory: Factory, options: Options, like: Tensor) -> _Step:
    """A reference that branches on a float option is compiled for each of that option's values."""
    common = (factory, epoch(getattr(factory, "func", factory)), like.shape, like.dtype)
    everything = frozenset(options)
    choices = (frozenset[str](), everything - {"lr"}, everything)
    keys = [
        (*common, repr({n: x if n in fixed else jax.tree.map(_blank, x) for n, x in options.items()}))
        for fixed in choices
    ]
    for key, fixed in zip(keys, choices, strict=True) if not any(key in _steps for key in keys) else ():
        with contextlib.suppress(*[jax.errors.JAXTypeError] * (fixed != everything)):
            _steps[key] = _Step(factory, options, like, fixed)
            if len(_steps) > _COMPILED_KEPT:
                del _steps[next(iter(_steps))]
            break
    return next(_steps[key] for key in keys if key in _steps)


def _blank(x: Any) -> Any:
    return "float" if isinstance(x, float) else x


def couples_parameters(factory: Factory, options: Options) -> bool:
    """Whether one parameter's update depends on another's gradient, as it does under a global norm."""
    ones = np.arange(1.0, 7).reshape(2, 3)
    with _tracing(factory):
        init, update = _made(factory, options, torch.float32)

        def first(other: float) -> Any:
            state = init([ones, ones])
            for size in (1.0, other):
                updates, state = update([ones, ones * size], state, [ones, ones])
            return updates[0]

        try:
            return not np.array_equal(jax.jit(first)(1.0), jax.jit(first)(1e6), equal_nan=True)
        except (TypeError, AttributeError):  # It takes one array only, and so can couple none.
            return False


class Stepping:
    """The results of each step by name, as tensors [steps, *shape]."""

    def __init__(self, factory: Factory, steps: Sequence[Given], level: Level, seed: int) -> None:
        self._factory, self._given, self._level, self._seed = factory, steps, level, seed

    def _inputs(self) -> Iterator[tuple[Program, Arrays, Options]]:
        for x in self._given:
            step = _step_for(self._factory, x.options, x.before)
            yield step.program, {"param": _wide(x.before), "grad": _wide(x.grad)}, step.floats(x.options)

    @functools.cached_property
    def _states(self) -> list[Arrays]:
        """The exact results, after the state that it starts with."""
        first = self._given[0]
        with _tracing(self._factory):
            start = _made(self._factory, first.options, first.before.dtype)[0](_wide(first.before))
            found = [{name: _wide(x) for name, x in _named(start).items()}]
            for program, arrays, floats in self._inputs():
                found.append(jax.device_get(program.exact(found[-1] | arrays, {}, floats)))
        return found

    def _stacked(self, results: Sequence[Arrays], draws: bool) -> dict[str, Tensor]:
        floats = [name for name, x in results[0].items() if x.dtype.kind == "f"]
        stacked = {name: torch.from_numpy(np.stack([each[name] for each in results])) for name in floats}
        before = torch.stack([x.before.double().cpu() for x in self._given])
        return {UPDATE: stacked.pop("param") - (before[:, None] if draws else before), **stacked}

    @functools.cached_property
    def truths(self) -> dict[str, Tensor]:
        return self._stacked(self._states[1:], draws=False)

    def _seeds(self, step: int) -> np.ndarray:
        return np.random.SeedSequence([self._seed, step]).generate_state(DRAWS)

    @functools.cached_property
    def _noisy(self) -> list[Arrays]:
        generator, states = np.random.default_rng(self._seed), self._states
        errors = 1 + SINGLE * generator.uniform(-1, 1, (64, DRAWS))  # A kernel gets its options in fp32.
        half_ulp, found = torch.finfo(self._given[0].before.dtype).eps / 2, [_repeated(states[0])]
        with _tracing(self._factory):
            for t, (program, arrays, floats) in enumerate(self._inputs()):
                leaves, tree = jax.tree.flatten(floats)
                floats = jax.tree.unflatten(tree, [x * errors[i % len(errors)] for i, x in enumerate(leaves)])
                runs = found[-1] | _repeated(arrays)
                # The parameter may be rounded once more: by its decay, at random, or from a master copy.
                bound = half_ulp * np.exp2(np.frexp(arrays["param"])[1] - 1) * (arrays["param"] != 0)
                runs["param"] = runs["param"] + bound * generator.uniform(-1, 1, runs["param"].shape)
                leads = _repeated(states[t] | arrays)
                found.append(jax.device_get(program.noisy_from(self._level, self._seeds(t), runs, leads, floats)))
        return found

    @functools.cached_property
    def noisy(self) -> dict[str, Tensor]:
        """[steps, draws, *shape]. Each run keeps its own state, so its errors add up as an optimizer's do."""
        return self._stacked(self._noisy[1:], draws=True)

    def slack(self, t: int) -> Tensor | None:
        """How far near ties, such as a sign's, can move each element of the update at step t."""
        with _tracing(self._factory):
            step = _step_for(self._factory, (given := self._given[t]).options, given.before)
            if not step.program.has_choices:
                return None
            exact = _repeated(self._states[t] | {"param": _wide(given.before), "grad": _wide(given.grad)})
            errors = {
                name: self._noisy[t][name] - exact[name] for name in self._states[0] if exact[name].dtype == float
            }
            moved = np.zeros(given.before.shape)
            for gain, seeds in ((TIE_GAIN, self._seeds(t)), (-TIE_GAIN, ~self._seeds(t))):
                leads = exact | {name: exact[name] + gain * x for name, x in errors.items()}
                runs = step.program.tied_from(self._level, seeds, exact, leads, _repeated(step.floats(given.options)))
                moved = np.maximum(moved, np.nan_to_num(np.abs(runs["param"] - self._states[t + 1]["param"])).max(0))
        return TIE_ROOM * torch.as_tensor(moved)

    def unmodelled(self) -> list[str]:
        with _tracing(self._factory):
            return next(self._inputs())[0].unmodelled


def _repeated(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.broadcast_to(x, (DRAWS, *np.shape(x))), tree)
