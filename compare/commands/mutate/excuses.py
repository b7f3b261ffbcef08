"""Files of equivalent mutants: JSON objects from a mutant's name to the reason why it is still a correct kernel."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ...errors import BadInput
from ...row import Kind

OURS = sorted((Path(__file__).parents[2] / "ops").rglob("equivalent.json"))
# These words start the reason of a mutant that changes results, but by less than an honest kernel may.
_WITHIN_ROUNDING = re.compile(r"[\W_]*within[\W_]*rounding", re.IGNORECASE)


class Excuse(NamedTuple):
    kind: Kind
    reason: str


def _excuse(reason: str) -> Excuse:
    reason = " ".join(reason.split())
    if words := _WITHIN_ROUNDING.match(reason):
        return Excuse(Kind.WITHIN_ROUNDING, "Within rounding" + reason[words.end() :])
    return Excuse(Kind.EQUIVALENT, f"equivalent: {reason}")


def read_excuses(path: Path) -> dict[str, Excuse]:
    try:
        reasons = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise BadInput(f"{path}: expected JSON: {error}") from error
    if not isinstance(reasons, dict) or not all(isinstance(why, str) and why.strip() for why in reasons.values()):
        raise BadInput(f"{path}: expected a JSON object that gives a reason, as text, for each mutant's name")
    return {name: _excuse(why) for name, why in reasons.items()}
