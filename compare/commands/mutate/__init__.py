"""Planting single faults in the Triton kernels' source, to measure how many the gate catches."""
