"""The checks of an optimizer.

`training.py` drives it through a case, and `history.py` records what it did. `trajectory.py`, `convergence.py`,
`modes.py` and `resume.py` are the checks, which `exam.py` chooses among.
"""
