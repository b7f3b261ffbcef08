"""One file a check. Each takes a `Trial` and yields rows; none names an op."""
