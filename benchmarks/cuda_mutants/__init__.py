"""Mutants of KDA's CUDA kernels, for the campaign of `kerntwin mutate`. They run in the emulator, which needs g++.

`python -m benchmarks.cuda_mutants --sample 200 --seed 4`. A survivor needs a new case, or an excuse in equivalent.json.
misses.json says why the cases miss some that are true faults. Those still count as survivors.
"""
