"""The faults that can be planted in one Triton function, by rule."""

import ast
import copy
from collections.abc import Iterator
from typing import NamedTuple

from .mutant import told_apart

_BY_ONE = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_OPPOSITE = {ast.Lt: ast.GtE, ast.LtE: ast.Gt, ast.Gt: ast.LtE, ast.GtE: ast.Lt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
_SIGN = {ast.Add: ast.Sub, ast.Sub: ast.Add}


class Mutation(NamedTuple):
    rule: str
    line: int  # within the function's source, from 1
    column: int
    name: str  # "before -> after". No other mutation of the function has it.
    source: str  # of the whole function, mutated
    statement: range  # the lines of the innermost statement that it is in


def _changed(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _plus_one(node: ast.expr) -> ast.expr:
    return ast.BinOp(node, ast.Add(), ast.Constant(1))


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names


def _replacements(node: ast.AST, accumulators: set[str]) -> Iterator[tuple[str, ast.AST]]:
    """Yields the name of each rule that applies to this node, and what it puts in the node's place."""
    if isinstance(node, ast.Call):
        if any(keyword.arg == "mask" for keyword in node.keywords):
            yield "drop a mask", _changed(node, keywords=[k for k in node.keywords if k.arg not in ("mask", "other")])
        if _calls(node, "tl.where") and len(node.args) > 1:
            yield "drop a mask", node.args[1]
        if _calls(node, "tl.arange", "tl.program_id"):
            yield "shift an index", _plus_one(node)
        if _calls(node, "range", "tl.range") and node.args:
            bounds = node.args if len(node.args) > 1 else [ast.Constant(0), *node.args]
            yield "shift a bound", _changed(node, args=[_plus_one(bounds[0]), *bounds[1:]])
    elif isinstance(node, ast.Compare):
        for rule, table in (("shift a bound", _BY_ONE), ("flip a comparison", _OPPOSITE)):
            if kind := table.get(type(node.ops[0])):
                yield rule, _changed(node, ops=[kind()])
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield "flip a sign", node.operand
    elif isinstance(node, ast.BinOp | ast.AugAssign):
        if sign := _SIGN.get(type(node.op)):
            yield "flip a sign", _changed(node, op=sign())
        dropped = {ast.Add: "term", ast.Sub: "term", ast.Mult: "scale", ast.Div: "scale", ast.BitAnd: "mask"}
        if what := dropped.get(type(node.op)):
            yield f"drop a {what}", node.left if isinstance(node, ast.BinOp) else ast.Pass()
    if isinstance(node, ast.Assign | ast.AugAssign):
        name = ast.unparse(node.target if isinstance(node, ast.AugAssign) else node.targets[0])
        reads_itself = any(isinstance(x, ast.Name) and x.id == name for x in ast.walk(node.value))
        if name in accumulators and (isinstance(node, ast.AugAssign) or reads_itself):
            total = ast.BinOp(ast.Name(name), node.op, node.value) if isinstance(node, ast.AugAssign) else node.value
            rounded = f"{name} = ({ast.unparse(total)}).to(tl.bfloat16).to({name}.dtype)"
            yield "narrow an accumulator", ast.parse(rounded).body[0]


def _accumulators(tree: ast.AST) -> set[str]:
    """The names that start as float zeros."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            pairs = zip(
                *(x.elts if isinstance(x, ast.Tuple) else [x] for x in (node.targets[0], node.value)), strict=False
            )
            names |= {ast.unparse(a) for a, b in pairs if _calls(b, "tl.zeros") and "tl.float" in ast.unparse(b)}
    return names


def _mutations_in(function: ast.FunctionDef) -> Iterator[Mutation]:
    """Mutations that read alike still have the same name here."""
    accumulators = _accumulators(function)
    statements = {
        node: range(statement.lineno, (statement.end_lineno or 0) + 1)
        for statement in ast.walk(function)  # from the outside in
        if isinstance(statement, ast.stmt)
        for node in ast.walk(statement)
    }
    for parent in list(ast.walk(function)):
        for field, value in ast.iter_fields(parent):
            for i, node in enumerate(value if isinstance(value, list) else [value]):
                if not isinstance(node, ast.expr | ast.stmt):
                    continue
                for rule, new in _replacements(node, accumulators):
                    setattr(parent, field, [*value[:i], new, *value[i + 1 :]] if isinstance(value, list) else new)
                    mutated = ast.unparse(function)
                    setattr(parent, field, value)
                    name = f"{ast.unparse(node)} -> {ast.unparse(new)}"
                    yield Mutation(rule, node.lineno, node.col_offset, name, mutated, statements[node])


def mutations(source: str) -> list[Mutation]:
    """Every mutation of one function, in a fixed order. The function's decorators are left out of their source."""
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    function.decorator_list = []
    found = list(_mutations_in(function))
    as_written = sorted(found, key=lambda mutation: (mutation.line, mutation.column))
    names = dict(zip(as_written, told_apart([mutation.name for mutation in as_written]), strict=True))
    return [mutation._replace(name=names[mutation]) for mutation in found]
