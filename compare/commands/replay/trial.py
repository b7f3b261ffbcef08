"""A dump as a trial of its op."""

from ...checks.function.trial import FunctionTrial
from ...dumps.op_dump import OpDump


class ReplayTrial(FunctionTrial):
    """A trial whose only case is the dump."""

    on_tensor_cores = True  # A dump's own output comes from a GPU, wherever it is replayed.

    def __init__(self, dump: OpDump, name: str, device: str, runs_kernel: bool = False) -> None:
        super().__init__(dump.op, dump.case(name), device, seed=0, share=not runs_kernel)
        self.judged_on = device  # The op's own analysis sets the truths beside the dump's tensors.
