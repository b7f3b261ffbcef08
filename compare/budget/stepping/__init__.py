"""The budget of an optimizer: its reference, run over a training exactly and with noise.

`oracle.py` runs the reference. `marked.py` and `traced.py` are the two ways to place the noise, as for a function.
`coupled.py` traces a reference that takes all parameters together. `recording.py` records one that is a torch
optimizer, and `recorded.py` traces that. `series.py` judges one tensor over all the steps.
"""
