"""The one way in which kerntwin replaces an attribute of Triton's."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

Original = Callable[..., Any]  # a function of Triton's, as `Patches.wrap` hands it to its wrapper


class Patches(contextlib.ExitStack):
    """Replacements that are undone together, when the `with` block ends. To keep them for good, call `pop_all`.

    Example:
        with Patches() as patches:
            patches.wrap(Autotuner, "run", lambda original, *args, **kwargs: original(*args, **kwargs))
    """

    def add(self, owner: object, name: str, value: object) -> None:
        """Set `owner.name`, whether or not Triton has such an attribute."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set `owner.name`. If Triton no longer has that attribute, this raises an AttributeError."""
        self.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace the function `owner.name` by `wrapper`, which gets the original as its first argument."""
        original = getattr(owner, name)
        self.replace(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def keep_if_it_holds(apply: Callable[[Patches], None], holds: Callable[[], bool]) -> bool:
    """Apply some patches for good if their self-test passes, or else undo them. Returns whether they were kept."""
    with contextlib.suppress(Exception), Patches() as patches:
        apply(patches)
        if holds():
            patches.pop_all()
            return True
    return False
