"""`kerntwin replay`: from a dump of real tensors to one diagnosis.

`session` is the way in. `replayer` recognises the dump, with `readings` where its layout or its dtype is in doubt.
`diagnose` then judges a call of an op, and `without_op` any other.
"""
