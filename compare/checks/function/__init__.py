"""The checks of a function from tensors to tensors, one file each."""
