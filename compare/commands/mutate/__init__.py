"""Planting single faults in kernels' source, to measure how many the gate catches.

`campaign.py` samples, runs and reports any kind of `Mutant`. `triton_mutant.py` has the kind for Triton kernels.
"""
