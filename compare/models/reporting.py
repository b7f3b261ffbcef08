"""From what a session has found to its report."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..report.modules import folded
from ..report.text import detail
from ..result import Report, Table, finite
from ..row import Kind, Row
from .calls import Observed
from .findings import THE_MODEL, Cut, Finding, Setting
from .growth import Growth

_NAMES_SHOWN = 6


def _listed(names: Sequence[str]) -> str:
    shown = folded(names)
    more = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _end_rows(setting: Setting, growth: Growth | str, may_fail: bool, is_needed: bool) -> Iterator[Row]:
    """For a compiled model the end is needed, as it is all that is seen of the code that the user really runs."""

    def undecided(label: str, reason: str, **figures: Any) -> Row:
        if is_needed:
            return Row(
                setting.op, THE_MODEL, "end", label, "unsupported", kind=Kind.UNAVAILABLE, reason=reason, **figures
            )
        return Row(setting.op, THE_MODEL, "end", label, "info", reason=reason, **figures)

    if isinstance(growth, str):
        yield undecided("", f"the difference was not weighed, since {growth}")
        return
    for point in growth.ends:
        sizes = f"it errs by {point.error:.1e}, and rounding through all layers gives {point.of_rounding:.1e}"
        figures: dict[str, Any] = {"relative_error": finite(point.error), "relative_spread": finite(point.of_rounding)}
        reason = f"rounding does not explain it: {sizes}"
        if point.is_explained:
            if not point.has_few_numbers or all(each.has_few_numbers for each in growth.ends):
                yield Row(
                    setting.op,
                    THE_MODEL,
                    "end",
                    point.label,
                    "pass",
                    reason=f"rounding explains it: {sizes}",
                    **figures,
                )
        elif point.has_few_numbers:
            yield undecided(point.label, f"it has too few numbers to tell: {sizes}", **figures)
        elif may_fail:
            yield Row(
                setting.op, THE_MODEL, "end", point.label, "fail", kind=Kind.OVER_BUDGET, reason=reason, **figures
            )
        else:
            yield undecided(point.label, reason, **figures)


def _notes(cut: Cut, observed: Observed, growth: Growth | str, all_modules: Sequence[str]) -> Iterator[str]:
    yield from observed.notes
    joined = [member.name for part in cut.parts for member in part.members[1:]]
    if joined:
        yield f"These differ in form, or the reference lacks them, so they count as their parents: {_listed(joined)}."
    called = {call.name for call in observed.root.with_descendants()}
    within = {name.rsplit(".", depth)[0] for name in called for depth in range(name.count(".") + 1)}
    if idle := [name for name in all_modules if name and name not in within and name.rpartition(".")[0] in within]:
        yield f"No call of these was seen on this batch: {_listed(idle)}."
    if unseen := [part.call.name or THE_MODEL for part, judged in cut.judged.items() if judged.by_budget_alone]:
        yield f"Only the budget judged these, so a fault as small as their rounding would pass: {_listed(unseen)}."
    if shared := [x for judged in cut.judged.values() for x in judged.findings if x.row.status == "info"]:
        worst = max((finding.row for finding in shared), key=lambda row: row.severity)
        names = _listed([finding.module or THE_MODEL for finding in shared])
        yield f"The reference has the very same bits in some gradients that are over their budget: {names}."
        yield f"The worst is in {worst.case}, {detail(worst)}."
    read = [port.weight for part in cut.parts for port in part.inputs if port.weight]
    if narrowed := [weight.name for weight in read if weight.is_narrowed]:
        yield f"The model has rounded these, which the reference keeps wider: {_listed(narrowed)}."
    near_ties = sum(judged.near_ties for judged in cut.judged.values())
    from_end_to_end = 0 if isinstance(growth, str) else growth.ranked_otherwise
    if near_ties or from_end_to_end:
        yield (
            f"On a near tie, a router fell the other way for {near_ties} tokens, counted in each layer on the model's "
            f"own inputs, and for {from_end_to_end} against a run in fp64 from end to end. That is no fault."
        )


def _numbered(findings: Sequence[Finding], cut: Cut) -> list[Row]:
    """A module that is called several times has rows for each call, which then say which it is."""
    calls, numbers = Counter(part.call.name for part in cut.parts), dict[int, int]()
    so_far: Counter[str] = Counter()
    for part, judged in sorted(cut.judged.items(), key=lambda item: item[0].call.given.time):
        so_far[part.call.name] += 1
        if calls[part.call.name] > 1:
            numbers |= {id(finding): so_far[part.call.name] for finding in judged.findings}
    return [
        dataclasses.replace(x.row, tensor=f"{x.row.tensor} in call {numbers[id(x)]}") if id(x) in numbers else x.row
        for x in findings
    ]


def as_report(
    setting: Setting,
    observed: Observed,
    cut: Cut,
    findings: Sequence[Finding],
    growth: Growth | str,
    all_modules: Sequence[str],
) -> Report:
    failures = [finding for finding in findings if finding.row.status == "fail"]
    near_ties = sum(judged.near_ties for judged in cut.judged.values())
    ranks_as_the_model = cut.followed.rankings is not None and not (near_ties and not cut.followed.rankings)
    is_needed = observed.as_compiled is not None and not failures
    ends = list(_end_rows(setting, growth, not failures and ranks_as_the_model, is_needed))
    report = Report([setting.op], [*_numbered(findings, cut), *ends])
    fails_at_the_end = any(row.status == "fail" for row in ends)
    report.run["first_bad"] = failures[0].module if failures else "" if fails_at_the_end else None
    calls = sorted((part.call for part in cut.parts), key=lambda call: call.given.time)
    report.run["modules"] = {call.name or THE_MODEL: call.kind for call in calls}
    report.run["near_ties"] = near_ties if isinstance(growth, str) else max(near_ties, growth.ranked_otherwise)
    report.run["notes"] = list(_notes(cut, observed, growth, all_modules))
    if not isinstance(growth, str) and (points := [*growth.layers, *growth.ends]):
        rows = [[depth, x.error, x.of_rounding, x.label] for depth, x in enumerate(points) if not x.has_few_numbers]
        columns = ["depth", "the model's error", "rounding's", "after"]
        report.add_table(Table("The error's growth with depth", columns, rows, curve=len(rows) > 1))
    return report
