"""One file a check. Each takes a trial and yields rows; none names an op. `runner.py` runs them."""
