"""What a report says beside its rows. In the JSON report, these entries stand at the top level."""

from typing import Any, TypedDict


class RunInfo(TypedDict, total=False):
    """Each command fills in the entries that apply to it."""

    # What was asked for
    suite: str
    seed: int
    seeds: int  # `alarms` runs this many, from `seed` on.
    pattern: str | None
    kernel: str | None
    strict: bool
    forward_only: bool
    precision: str
    where: dict[str, str]
    ranks: int
    asked: list[str]  # The ops that were named, or else all. A pattern may leave some of them without a case.
    dump: str
    # Where it ran
    device: str
    device_name: str
    versions: dict[str, str]
    commit: str | None  # of the working directory
    # A run that is split with --shard
    shard: list[int] | None  # I and N
    expected: list[str]  # The ops that all the parts together must judge.
    source: str  # A hash of what the commit's name leaves out.
    shards: list[dict[str, Any]]  # After `merge`, each part's own entries.
    # What came of it
    durations: dict[str, dict[str, float]]  # seconds, by op and case
    notes: list[str]
    evidence: list[dict[str, Any]]  # `Report.tables` gives these as `Table`s.
    mutants: int  # How many there are, of which the rows may be a sample.
    diagnosis: str
    sentence: str
    # A whole model
    first_bad: str | None
    modules: dict[str, str]  # The class of each module that was judged apart, in the order of execution.
    near_ties: int  # How many tokens a router ranked otherwise than the truth, summed over the layers.
    dumps: dict[str, str]  # The file of each failing module that was saved.
