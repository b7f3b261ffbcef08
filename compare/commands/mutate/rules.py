"""The faults that can be planted in one function, by rule."""

import ast
import copy
from collections.abc import Iterator
from typing import NamedTuple

_BY_ONE = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_OPPOSITE = {ast.Lt: ast.GtE, ast.LtE: ast.Gt, ast.Gt: ast.LtE, ast.GtE: ast.Lt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
_SIGN = {ast.Add: ast.Sub, ast.Sub: ast.Add}


class Mutation(NamedTuple):
    rule: str
    line: int  # within the function's source, from 1
    before: str
    after: str
    source: str  # of the whole function, mutated
    statement: range  # the lines of the innermost statement that it is in
    twin: tuple[int, int] = (1, 1)  # which it is, in the source's order, of how many in the function that read alike

    @property
    def name(self) -> str:
        """It tells this one from every other in the function, and survives edits that add or remove no twin."""
        return f"{self.before} -> {self.after}" + " ({} of {})".format(*self.twin) * (self.twin[1] > 1)


def _but(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _plus_one(node: ast.expr) -> ast.expr:
    return ast.BinOp(node, ast.Add(), ast.Constant(1))


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names


def _replacements(node: ast.AST, accumulators: set[str]) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(node, ast.Call):
        if any(keyword.arg == "mask" for keyword in node.keywords):
            yield "drop a mask", _but(node, keywords=[k for k in node.keywords if k.arg not in ("mask", "other")])
        if _calls(node, "tl.where") and len(node.args) > 1:
            yield "drop a mask", node.args[1]
        if _calls(node, "tl.arange", "tl.program_id"):
            yield "shift an index", _plus_one(node)
        if _calls(node, "range", "tl.range") and node.args:
            bounds = node.args if len(node.args) > 1 else [ast.Constant(0), *node.args]
            yield "shift a bound", _but(node, args=[_plus_one(bounds[0]), *bounds[1:]])
    elif isinstance(node, ast.Compare):
        for rule, table in (("shift a bound", _BY_ONE), ("flip a comparison", _OPPOSITE)):
            if kind := table.get(type(node.ops[0])):
                yield rule, _but(node, ops=[kind()])
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield "flip a sign", node.operand
    elif isinstance(node, ast.BinOp | ast.AugAssign):
        if sign := _SIGN.get(type(node.op)):
            yield "flip a sign", _but(node, op=sign())
        dropped = {ast.Add: "term", ast.Sub: "term", ast.Mult: "scale", ast.Div: "scale", ast.BitAnd: "mask"}
        if what := dropped.get(type(node.op)):
            yield f"drop a {what}", node.left if isinstance(node, ast.BinOp) else ast.Pass()
    if isinstance(node, ast.Assign | ast.AugAssign):
        name = ast.unparse(node.target if isinstance(node, ast.AugAssign) else node.targets[0])
        reads_itself = any(isinstance(x, ast.Name) and x.id == name for x in ast.walk(node.value))
        if name in accumulators and (isinstance(node, ast.AugAssign) or reads_itself):
            total = ast.BinOp(ast.Name(name), node.op, node.value) if isinstance(node, ast.AugAssign) else node.value
            yield (
                "narrow an accumulator",
                ast.parse(f"{name} = ({ast.unparse(total)}).to(tl.bfloat16).to({name}.dtype)").body[0],
            )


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


def _placed(source: str) -> Iterator[tuple[tuple[int, int], Mutation]]:
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    function.decorator_list = []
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
                for rule, new in _replacements(node, accumulators) if isinstance(node, ast.expr | ast.stmt) else ():
                    setattr(parent, field, [*value[:i], new, *value[i + 1 :]] if isinstance(value, list) else new)
                    mutated = ast.unparse(function)
                    setattr(parent, field, value)
                    place = (node.lineno, node.col_offset)
                    yield (
                        place,
                        Mutation(rule, node.lineno, ast.unparse(node), ast.unparse(new), mutated, statements[node]),
                    )


def mutations(source: str) -> Iterator[Mutation]:
    """Every mutant of one function, in a fixed order. Its decorators are left out of their source."""
    placed = list(_placed(source))
    for place, mutation in placed:
        twins = sorted(where for where, other in placed if other.name == mutation.name)
        yield mutation._replace(twin=(twins.index(place) + 1, len(twins)))
