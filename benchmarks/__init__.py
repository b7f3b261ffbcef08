"""The scripts and the adapters behind the figures in docs/. They are not in the wheel.

Run a script from the checkout's root, as `python -m benchmarks.time_eager`. There, an adapter is an op or a kernel for
any command, as in `kerntwin run benchmarks.foreign:LIGER_ROPE`.
"""
