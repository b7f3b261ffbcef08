"""What no single part shows: a gradient that is cut, a result without a partner, and errors that may cancel."""

from collections.abc import Iterable, Iterator

from ..row import Kind
from .calls import RETURNED, ModuleCall
from .findings import Cut, Finding, Judged, Setting
from .masks import is_mask
from .parts import Part
from .weights import Weight

_GROSS = 0.1  # A relative error this large may be another form of the same values, and is no small fault.
_MOST_WEIGHTS_TO_JOIN = 2**27  # elements, in the modules that are joined to their parent on that suspicion


def cut_gradients(cut: Cut, setting: Setting) -> Iterator[Finding]:
    """A tensor that the model has detached gets no cotangent, so no gradient could show that."""
    used = {seen for part in cut.parts for seen in part.uses}
    reason = "no gradient flows through it, although one does in the reference"
    for part in cut.parts:
        for port in part.results:
            if port.is_trained and port.seen in used and not (port.seen.requires_grad or port.seen.in_object):
                yield setting.finding(
                    part.call.name, port.time, "gradients", port.label, "fail", kind=Kind.NO_BACKWARD, reason=reason
                )


def unpaired_results(root: ModuleCall, cut: Cut, setting: Setting) -> Iterator[Finding]:
    made, shown = root.made, cut.followed.shown
    returned = {path: x for path, x in made.tensors.items() if path.startswith(RETURNED) and not x.in_object}
    if shown.isdisjoint(returned.values() or made.tensors.values()):
        shapes = ", ".join(str(list(seen.value.shape)) for seen in returned.values()) or "no tensor"
        reason = f"the model returns {shapes}, and the reference nothing of such a shape"
        yield setting.finding("", made.time, "accuracy", RETURNED, "fail", kind=Kind.MALFORMED, reason=reason)
        return
    for path, seen in returned.items():
        if seen not in shown:
            reason = "the reference returns no such result"
            yield setting.finding("", made.time, "accuracy", path, "unsupported", kind=Kind.UNAVAILABLE, reason=reason)


def _gross(judged: Judged) -> list[Finding]:
    return [
        finding
        for finding in judged.failures
        if finding.row.check == "accuracy" and (finding.row.relative_error or 0) > _GROSS
        if finding.port and not is_mask(finding.port.value)
    ]


def may_cancel(cut: Cut, part: Part, weights: Iterable[Weight]) -> set[str]:
    """Return the part's children that may only divide the work with it in another way, and the modules within them.

    Such a child shows two of three gross errors: in what it gets, in its own results, and in the part's later ones.
    """
    if not (own := _gross(cut.judged.get(part, Judged()))):
        return set()
    suspects: list[ModuleCall] = []
    for child, judged in cut.judged.items():
        if any(child.call in member.children for member in part.members):
            before = any(finding.port and finding.port.call is child.call for finding in own)
            after = any(finding.order[1] > child.call.made.time for finding in own)
            if [before, bool(_gross(judged)), after].count(True) >= 2:
                suspects.append(child.call)
    names = {call.name for suspect in suspects for call in suspect.with_descendants()}
    size = sum(weight.value.numel() for weight in weights if weight.name.rpartition(".")[0] in names)
    return names if size <= _MOST_WEIGHTS_TO_JOIN else set()
