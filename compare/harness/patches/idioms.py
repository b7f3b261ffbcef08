"""What compiles for a GPU, but fails in Triton's interpreter: autotuning, libdevice, and some methods and operators."""

import ast
import inspect
import math
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice as declared
from triton.runtime import autotuner
from triton.runtime import interpreter as stock

from torch_impl.interpreter.patches import Original, Patches

from . import libdevice, on_tiles
from .calls import Function
from .needs_gpu import CannotInterpret
from .proof import Patch, proven

# Triton's own cache may hold functions that were rewritten without these idioms.
_REWRITTEN: dict[Function, Function] = {}
_MATH_METHODS = [name for name, x in vars(tl.math).items() if tl.core.is_builtin(x) and hasattr(tl.tensor, name)]


def _callee(function: Function) -> Function:
    """Return what a kernel's call of this function must run. For one of libdevice's, that is its stand-in."""
    if function is min or function is max:
        return on_tiles.smallest if function is min else on_tiles.largest
    module = getattr(function, "__module__", None)
    if not (isinstance(module, str) and module.startswith("triton.language.extra")):
        return function
    if found := libdevice.stand_in(function.__name__):
        return found
    raise CannotInterpret(f"{module}.{function.__name__} has no stand-in for the interpreter")


def _of_semantic(name: str, *args: ast.expr) -> ast.Call:
    """A call of a method of `interpreter_semantic`, which Triton puts among the globals of what it rewrites."""
    return ast.Call(ast.Attribute(ast.Name("interpreter_semantic", ast.Load()), name, ast.Load()), list(args), [])


class _Idioms(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """A float argument and a loop's index are tensors on a GPU, and Python's numbers here."""
        self.generic_visit(node)
        if node.attr in ("to", "cast", "dtype"):
            node.value = ast.copy_location(_of_semantic("to_tensor", node.value, ast.Constant(False)), node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A libdevice function may have been imported under any name."""
        self.generic_visit(node)
        node.func = ast.copy_location(_of_semantic("kerntwin_callee", node.func), node.func)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            return ast.copy_location(_of_semantic("kerntwin_not", node.operand), node)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """Each operand becomes a lambda, since a constant may stop those after it from being evaluated."""
        self.generic_visit(node)
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.copy_location(ast.Lambda(no_arguments, value), value) for value in node.values]
        name = "kerntwin_and" if isinstance(node.op, ast.And) else "kerntwin_or"
        return ast.copy_location(_of_semantic(name, *operands), node)


def _call_of_math(name: str) -> Function:
    """Return `tile.name()` as a call of `tl.math.name`. The interpreter replaces that function, but not the method."""
    return lambda *args, **kwargs: getattr(tl.math, name)(*args, **kwargs)


def _transform(original: Original, self: stock.FunctionRewriter, source: str) -> ast.AST:
    tree = original(self, source)
    function = tree.body[0]
    function.body = [_Idioms().visit(statement) for statement in function.body]
    return ast.fix_missing_locations(tree)


def _bench(
    original: Original, self: autotuner.Autotuner, *args: object, config: triton.Config, **meta: object
) -> list[float]:
    """There is nothing to time, so the first config wins. It still runs, since tuning can repeat an update in place."""
    if self._do_bench is not None:
        return original(self, *args, config=config, **meta)
    if config is not self.prune_configs(meta)[0]:
        return [math.inf] * 3

    def launch_once(launch: Callable[[], None], quantiles: object) -> list[float]:
        launch()
        return [0.0] * 3

    with mock.patch.dict(vars(self), do_bench=launch_once):
        return original(self, *args, config=config, **meta)


def _launch(original: Original, self: stock.GridExecutor, /, *args: object, **kwargs: object) -> None:
    """On a GPU, a grid function gets the launch's own arguments. The interpreter would give it tiles."""
    if callable(self.grid):
        signature = inspect.signature(self.fn)
        bound = signature.bind(*args, **{name: x for name, x in kwargs.items() if name in signature.parameters})
        bound.apply_defaults()
        self.grid = self.grid(bound.arguments)
    original(self, *args, **kwargs)


def _probe(x: tl.tensor, small: tl.tensor, scale: tl.tensor, STEPS: tl.constexpr) -> None:
    for i in tl.range(STEPS):
        value = declared.rsqrt(tl.load(x + i.to(tl.int64))) * scale.to(tl.float32)
        tl.store(small + i, value.to(tl.float8e4nv))


def _holds(patch: Patch) -> bool:
    x = torch.tensor([4.0, 1e-8], dtype=torch.float32, device="cpu")
    small, configs = torch.zeros_like(x, dtype=torch.float8_e4m3fn), [triton.Config({"STEPS": n}) for n in (2, 1)]
    with patch():
        triton.autotune(configs, key=[], cache_results=True)(stock.InterpretedFunction(_probe))[(1,)](x, small, 3.95)
    return small.float().tolist() == [2, 448]


@proven("run autotuners, libdevice and fp8 casts in the interpreter", _holds)
def gpu_idioms() -> Iterator[None]:
    """Let the interpreter run kernels that were written with only a GPU in mind."""

    def skip_the_disk(
        original: Original, self: autotuner.Autotuner, key: object, configs: object, tune: Callable[[], None]
    ) -> None:
        tune()

    with Patches() as patches:
        patches.replace(stock.InterpretedFunction, "rewritten_fn", _REWRITTEN)
        patches.add(stock.interpreter_semantic, "kerntwin_callee", _callee)
        patches.add(stock.interpreter_semantic, "kerntwin_not", on_tiles.logical_not)
        patches.add(stock.interpreter_semantic, "kerntwin_and", on_tiles.logical_and)
        patches.add(stock.interpreter_semantic, "kerntwin_or", on_tiles.logical_or)
        for name in _MATH_METHODS:
            patches.replace(tl.tensor, name, _call_of_math(name))
        patches.wrap(stock.FunctionRewriter, "_transform_ast", _transform)
        patches.wrap(stock.InterpreterBuilder, "create_fp_to_fp", libdevice.cast_fp8)
        patches.wrap(stock.InterpreterBuilder, "create_dot", libdevice.dot_fp8)
        patches.wrap(stock.GridExecutor, "__call__", _launch)
        patches.wrap(autotuner.Autotuner, "_bench", _bench)
        patches.wrap(autotuner.Autotuner, "check_disk_cache", skip_the_disk)
        yield
