"""What to run. The command, `verify` and the pytest plugin all say it with a `RunRequest`."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..declare import BaseOp, Case, Kernel
from ..declare.space import as_text
from ..errors import BadInput
from ..ops.selection import find_kernel, find_op, select
from ..run_info import RunInfo

Pins = tuple[tuple[str, str], ...]


def as_pins(where: Mapping[str, object] | None) -> Pins:
    """Dimensions and their values, as `--where` would give them."""
    return tuple((name, as_text(value)) for name, value in (where or {}).items())


@dataclass(frozen=True)
class RunRequest:
    """One op, and the options of `kerntwin run` for it. If it names its op and kernel, a worker can be sent it."""

    op: BaseOp | str
    kernel: Kernel | str | None = None
    device: str = "cpu"  # `choose_device` has chosen it.
    suite: str = "quick"
    pattern: str | None = None
    seed: int = 0
    strict: bool = False
    forward_only: bool = False
    precision: str | None = None
    checks: tuple[str, ...] = ()  # Every case gets these too.
    where: Pins = ()
    ranks: int | None = None
    starts_ranks: bool = True  # If not, the op gets none of its sharded cases.

    def __post_init__(self) -> None:
        if self.ranks is not None and not (type(self.ranks) is int and self.ranks >= 1):
            raise BadInput(f"ranks: expected a count of 1 or more, got {self.ranks!r}")

    @property
    def is_by_name(self) -> bool:
        """Whether another process can find the same op and kernel."""
        return isinstance(self.op, str) and not callable(self.kernel)

    def prepare(self) -> BaseOp:
        """The op as it is to be judged. This may import triton, so the device must have been chosen."""
        if isinstance(self.op, str):
            op = find_op(self.op, self.kernel)
        elif not isinstance(self.op, BaseOp):
            raise BadInput(f"expected a compare.Op or the name of one, got a {type(self.op).__name__}")
        else:
            op = self.op if self.kernel is None else self.op.with_kernel(find_kernel(self.kernel))
        op = op.where(dict(self.where))
        if self.checks:
            op = op.with_checks(self.checks)
        if self.starts_ranks:
            op = op.on_ranks(self.ranks)
        if self.precision:
            op = op.at_precision(self.precision)
        return op.forward_only() if self.forward_only else op

    def cases(self, prepared: BaseOp) -> list[Case]:
        """Those that the suite and the pattern pick from what `prepare` gave."""
        return [case for _, case in select([prepared], self.suite, self.pattern)]

    def flags(self) -> tuple[str, ...]:
        """The options that a command needs to repeat one of its cases, beside the kernel, the suite and the seed."""
        flags = ["--device", self.device]
        if self.strict:
            flags.append("--strict")
        if self.forward_only:
            flags.append("--forward-only")
        if self.precision:
            flags += ["--precision", self.precision]
        for name in self.checks:
            flags += ["--check", name]
        for name, value in self.where:
            flags += ["--where", f"{name}={value}"]
        if self.ranks:
            flags += ["--ranks", str(self.ranks)]
        return tuple(flags)

    def as_run_info(self) -> RunInfo:
        """What a report says was asked for."""
        info = RunInfo(suite=self.suite, seed=self.seed, pattern=self.pattern)
        info["kernel"] = self.kernel if isinstance(self.kernel, str) else None
        info["strict"], info["forward_only"] = self.strict, self.forward_only
        if self.precision:
            info["precision"] = self.precision
        if self.where:
            info["where"] = dict(self.where)
        if self.ranks:
            info["ranks"] = self.ranks
        return info
