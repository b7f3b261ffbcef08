"""Calling a kernel: on which device, with what around its memory, and what becomes of its exceptions."""
