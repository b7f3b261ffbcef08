"""Judging a whole model, one module at a time. docs/models.md describes the method.

1. The model runs once. Each tensor that enters or leaves a module is kept, with its gradient: `calls.py`.
2. The reference runs on those very tensors. Its code between the modules that both share falls into **parts**, one for
   each call: `sharing.py` and `parts.py`. A part is a module's own code, without that of its shared children.
3. Each part is a small op, and gets the budget that any op gets: `judging.py`.
4. The reference runs from end to end in fp64, with and without each part's rounding: `growth.py`.

`in_torch/` and `in_jax/` do the running for a model in either framework. `session.py` ties the steps together.
"""
