"""Dumps of real tensors: capturing them, reading them, and naming their entries."""
