"""Every public function and class documents its arguments and its result, and has an example."""

import doctest
import inspect

import jax
import pytest
import torch

import compare
import jax_ref
import torch_impl
from docs.generate_api import PAGE, entries, page, public_names, sections

PUBLIC = dict(public_names())
# Their examples need no file, model or GPU.
RUNNABLE = """
    Op Case Draw Space edges Sharding Stages Groups Carry Peer from_jax verify assert_matches verify_call assert_close
    Report Row
"""


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_and_the_result_are_documented_with_an_example(name):
    found = sections(PUBLIC[name])
    described = [entries(body) for heading, body in found.items() if heading.startswith("Args")]
    arguments = {each.lstrip("*") for table in described for names in table for each in names.split(", ")}
    assert arguments == set(inspect.signature(PUBLIC[name]).parameters)
    assert inspect.isclass(PUBLIC[name]) or {"Returns", "Yields"} & found.keys()
    examples = doctest.DocTestParser().get_examples(found["Example"])
    assert [compile(example.source, name, "exec") for example in examples]


@pytest.mark.usefixtures("unexplained")
@pytest.mark.parametrize("name", RUNNABLE.split())
def test_the_examples_do_what_they_show(name):
    names = {"compare": compare, "jax": jax, "jnp": jax.numpy, "jax_ref": jax_ref, "torch": torch}
    text = sections(getattr(compare, name))["Example"]
    test = doctest.DocTestParser().get_doctest(text, names | {"torch_impl": torch_impl}, name, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "run `python -m docs.generate_api`"
