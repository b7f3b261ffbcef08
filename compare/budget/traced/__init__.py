"""The rounding model of a reference that marks nothing: its rounding points are read off its jaxpr.

`rules.py` says what each primitive is, `facts.py` what is known of each value before anything runs, `rounding.py` how
much noise goes where, and `interpreter.py` runs the jaxpr with it. docs/verdict.md has the same in words.
"""
