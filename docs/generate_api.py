"""Write docs/api.md from the docstrings of the public names. Run it from the root: `python -m docs.generate_api`."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

PAGE = Path(__file__).with_name("api.md")
_PACKAGES = ("compare", "torch_impl")
_ANALYSES = {
    "compare.ops.kda_analysis": ("investigate", "forms", "conditioning"),
    "compare.ops.moe_replay": ("tokens_per_expert", "weight_statistics", "stage_trace"),
    "compare.ops.psgd_replay": ("spectra",),
}
_INTRODUCTION = """\
# API reference

`python -m docs.generate_api` writes this page from the docstrings. [glossary.md](glossary.md) explains the terms.
The examples assume `import compare, jax, jax.numpy as jnp, jax_ref, torch, torch_impl`.
"""
_SECTION = re.compile(
    r"^(Args(?:, [^:\n]+)?|Attributes|Returns|Yields|Raises|Example):\n((?:    .*\n|\n(?=    ))+)", re.M
)
_ENTRY = re.compile(r"^(\*{0,2}\w+(?:, \w+)*): (.*(?:\n    .*)*)", re.M)
_LONGEST_LINE = 116


def public_names() -> Iterator[tuple[str, Callable[..., object]]]:
    """Each public function and class, under the name by which it is imported."""
    modules = {package: importlib.import_module(package).__all__ for package in _PACKAGES} | _ANALYSES
    for module, names in modules.items():
        for name in sorted(names, key=str.lower):
            yield f"{module}.{name}", getattr(importlib.import_module(module), name)


def sections(documented: object) -> dict[str, str]:
    """The parts of a docstring by their headings, without their indentation."""
    found = _SECTION.findall(f"{inspect.getdoc(documented)}\n")
    return {heading: textwrap.dedent(body) for heading, body in found}


def entries(section: str) -> dict[str, str]:
    """What a section such as `Args` says of each name."""
    return {names: " ".join(meaning.split()) for names, meaning in _ENTRY.findall(section)}


def _as_source(parameter: inspect.Parameter) -> str:
    """A default that is no plain data is shown as `...`, since its text would change with the libraries."""
    name = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    if parameter.default is parameter.empty:
        return name
    is_plain = isinstance(parameter.default, bool | int | float | str | tuple | torch.dtype | None)
    return f"{name}={parameter.default!r}" if is_plain else f"{name}=..."


def _signature(name: str, function: Callable[..., object]) -> str:
    words: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if parameter.name != "self":
            words.append(_as_source(parameter).replace(" ", "\N{NO-BREAK SPACE}"))
    lines = textwrap.fill(f"{name}({', '.join(words)})", _LONGEST_LINE, subsequent_indent="    ")
    return lines.replace("\N{NO-BREAK SPACE}", " ")


def _table(heading: str, rows: dict[str, str]) -> str:
    lines = [f"| {heading} | Meaning |", "|---|---|"]
    for names, meaning in rows.items():
        cell = meaning.replace("|", "\\|")
        lines.append(f"| `{names}` | {cell} |")
    return "\n".join(lines)


def _members(cls: type) -> dict[str, str]:
    """The first paragraph of each public method and property that has a docstring."""
    members = {}
    for name, member in vars(cls).items():
        function = getattr(member, "__func__", member)
        if not name.startswith("_") and (inspect.isfunction(function) or isinstance(member, property)):
            if summary := " ".join((function.__doc__ or "").split("\n\n")[0].split()):
                shown = name if isinstance(member, property) else _signature(name, getattr(cls, name))
                members[" ".join(shown.split())] = summary
    return members


def _as_markdown(name: str, documented: Callable[..., object]) -> Iterator[str]:
    """The paragraphs of one name's entry."""
    yield f"## `{name}`"
    yield f"```text\n{_signature(name.rpartition('.')[2], documented)}\n```"
    yield re.sub(r"\n{3,}", "\n\n", _SECTION.sub("", f"{inspect.getdoc(documented)}\n")).strip()
    for heading, body in sections(documented).items():
        if heading == "Example":
            yield f"```python\n{body.strip()}\n```"
        elif heading.startswith(("Args", "Attributes")):
            yield _table(heading.replace("Args", "Arguments"), entries(body))
        else:
            yield f"**{heading}:** {' '.join(body.split())}"
    if inspect.isclass(documented) and (members := _members(documented)):
        yield _table("Members", members)


def page() -> str:
    """The text of docs/api.md."""
    names = dict(public_names())
    index = ", ".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in names)
    paragraphs = [paragraph for name, documented in names.items() for paragraph in _as_markdown(name, documented)]
    return "\n\n".join([_INTRODUCTION.strip(), index, *paragraphs]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
