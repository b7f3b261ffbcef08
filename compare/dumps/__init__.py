"""Dumps of real tensors: capturing them in a training run, reading them, and naming their entries."""
