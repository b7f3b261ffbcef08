"""Ready ops for the optimizers that many people write. torch's own class stands in for ours, where it has one."""

from .declarations import ADAFACTOR, ADAMW, LION, MUON

OPTIMIZERS = {op.name: op for op in (ADAMW, LION, MUON, ADAFACTOR)}
