"""The rounding model of a reference that marks nothing: its rounding points are read off its jaxpr.

| File | Its job |
|---|---|
| `graph.py` | Reads a jaxpr. No other file knows how a version of JAX spells a call or a loop. |
| `rules.py` | Says what each primitive is. |
| `facts.py`, `logarithms.py` | Say what is known of each value before anything runs. |
| `rounding.py`, `steps.py`, `choices.py` | Say how much noise a primitive gets, and where. |
| `interpreter.py`, `program.py` | Run the graph with that noise. |
| `self_test.py` | Refuses a JAX of which our assumptions do not hold. |

docs/rounding.md has the same in words.
"""
