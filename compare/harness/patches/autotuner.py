"""Making Triton's autotuners launch a config of our choice, and not only their winner."""

from collections.abc import Iterator

import triton
from triton.runtime import autotuner, errors, interpreter

from torch_impl.interpreter.patches import Original, Patches

from .proof import Patch, proven


def _holds(patch: Patch) -> bool:
    launched, counts = [], list[int]()

    def kernel(SIZE: int) -> None: ...

    class Recorded(interpreter.InterpretedFunction):
        def run(self, *args: object, SIZE: int, **options: object) -> None:
            launched.append(SIZE)

    tuned = triton.autotune([triton.Config({"SIZE": size}) for size in (1, 2, 3)], key=[])(Recorded(kernel))
    with patch(1, counts):
        tuned[(1,)]()
    return (launched, counts) == ([2], [3])


@proven("try each config of an autotuner", _holds)
def autotuners_take(index: int, counts: list[int]) -> Iterator[None]:
    """Make each autotuner launch its config `index`, and add to `counts` how many configs it has."""

    def run(original: Original, self: autotuner.Autotuner, *args: object, **kwargs: object) -> object:
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        candidates, configs = self.prune_configs(kwargs), self.configs
        counts.append(len(candidates))
        for shift in range(len(candidates)):
            self.configs = [candidates[(index + shift) % len(candidates)]]
            try:
                return original(self, *args, **kwargs)
            except errors.OutOfResources:  # The autotuner could not pick this one either.
                if shift == len(candidates) - 1:
                    raise
            finally:
                self.configs = configs
        raise RuntimeError("the autotuner has pruned all of its configs")

    with Patches() as patches:
        patches.wrap(autotuner.Autotuner, "run", run)
        yield
