"""The scripts and adapters of benchmarks/ still fit the code and the docs. Most of them need a GPU to run."""

import importlib
import pkgutil
import re

import pytest
import torch
from helpers import ROOT

import benchmarks
from benchmarks.foreign import with_first_configs

DOCS = "".join(page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")))


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_imports_and_has_what_the_docs_name(name):
    try:
        module = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name not in ("peft", "sglang", "transformers", "vllm"):
            raise
        pytest.skip(f"needs {error.name}")
    assert re.search(rf"benchmarks[./]{name}\b", DOCS)
    named = set(re.findall(rf"benchmarks\.{name}:(\w+)", DOCS)) - {"NAME"}
    assert named - set(vars(module)) == set()


def test_the_docs_name_no_script_that_is_gone():
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    assert set(re.findall(r"benchmarks[./](\w+)", DOCS)) <= modules
    assert [path for path in re.findall(r"\btests/[\w/]+\.\w+", DOCS) if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("keeps_state", [False, True])
def test_the_adapter_for_fla_core_passes_every_gradient_through(keeps_state):
    def theirs(x, initial_state, cu_seqlens, scale):
        return scale * x * initial_state, x + cu_seqlens if keeps_state else None

    x, state = torch.tensor([2.0], requires_grad=True), torch.tensor([3.0], requires_grad=True)
    y, final = with_first_configs(theirs, x=x, initial_state=state, cu_seqlens=torch.tensor([1]), scale=5)
    (y + final if keeps_state else y).backward()
    assert (y.item(), final is None, x.grad.item(), state.grad.item()) == (30, not keeps_state, 15 + keeps_state, 10)
