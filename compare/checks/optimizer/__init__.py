"""The checks of an optimizer, one file each."""
