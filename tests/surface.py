"""The public surface as plain data. `data/released_0.1.0.json` is this, as commit 51625a0 gave it."""

import importlib
import inspect

import click

PACKAGES = ("compare", "torch_impl", "jax_ref")
# The modules that the docs of that commit gave, with the names that a reader was sent there for.
DOCUMENTED = {
    "compare.declare": "Benchmark Case Draw EXTRA_CHECKS Findings Groups Inputs Op Peer Replay Stages Stepper",
    "compare.budget": "Budget CHANCE TILE_FLOOR TILE_LIMIT Verdict WHOLE_LIMIT",
    "compare.ops": "OPS",
    "compare.ops.moe_replay": "stage_trace tokens_per_expert weight_statistics",
    "compare.ops.kda_analysis": "Growth conditioning forms growth investigate key_norms one_head state_growth",
    "compare.ops.psgd_replay": "spectra",
}


def arguments(function):
    """Each as [name, kind, default]. A default that is not plain data shows as "default"."""

    def default(p):
        plain = isinstance(p.default, bool | int | float | str | tuple | None)
        return None if p.default is p.empty else repr(p.default) if plain else "default"

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def find(path):
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def names():
    exported = {package: importlib.import_module(package).__all__ for package in PACKAGES}
    for module, members in (exported | {module: text.split() for module, text in DOCUMENTED.items()}).items():
        for name in members:
            x = find(f"{module}:{name}")
            yield f"{module}:{name}", arguments(x) if inspect.isfunction(x) or inspect.isclass(x) else None
            for member, y in vars(x).items() if inspect.isclass(x) else ():
                if not member.startswith("_") and isinstance(y, property | classmethod | type(find)):
                    yield (
                        f"{module}:{name}.{member}",
                        None if isinstance(y, property) else arguments(getattr(x, member)),
                    )


def flags():
    from compare.cli import main

    def describe(p):
        choices = list(p.type.choices) if isinstance(p.type, click.Choice) else None
        return [p.nargs, p.default if isinstance(p.default, str | int | float) else None, choices]

    return {name: {p.opts[0]: describe(p) for p in command.params} for name, command in main.commands.items()}


def cases():
    from compare.ops import OPS

    return {
        name: {
            "quick": [case.name for case in op.cases if case.quick],
            "full": [case.name for case in op.cases],
            "bench": [benchmark.case.name for benchmark in op.benchmarks],
        }
        for name, op in OPS.items()
    }
