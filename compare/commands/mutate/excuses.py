"""Files of equivalent mutants: JSON objects from a mutant's name to the reason why it is still a correct kernel."""

import json
from pathlib import Path
from typing import NamedTuple

from ...errors import BadInput
from ...row import Kind

OURS = sorted((Path(__file__).parents[2] / "ops").rglob("equivalent.json"))
_SLIGHT = "Within rounding"  # starts the reason of a mutant that changes results, but by less than an honest kernel may


class Excuse(NamedTuple):
    kind: Kind
    reason: str


def read_excuses(path: Path) -> dict[str, Excuse]:
    try:
        reasons = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise BadInput(f"{path}: expected JSON: {error}") from error
    if not isinstance(reasons, dict) or not all(isinstance(why, str) and why for why in reasons.values()):
        raise BadInput(f"{path}: expected a JSON object that gives a reason, as text, for each mutant's name")
    return {
        name: Excuse(Kind.WITHIN_ROUNDING, why)
        if why.startswith(_SLIGHT)
        else Excuse(Kind.EQUIVALENT, f"equivalent: {why}")
        for name, why in reasons.items()
    }
