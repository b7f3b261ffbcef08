"""Proving, before its first use, that a patch of Triton still does its job."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import triton

from ...errors import CannotJudge, describe

Patch = Callable[..., AbstractContextManager[None]]
PROOFS: dict[str, Callable[[], None]] = {}  # by purpose: what raises CannotJudge if that patch no longer holds


def proven(purpose: str, holds: Callable[[Patch], bool]) -> Callable[[Callable[..., Iterator[None]]], Patch]:
    """Make a context manager of a generator, which refuses to start unless `holds` has once been true of it."""

    def decorate(generator: Callable[..., Iterator[None]]) -> Patch:
        patch = contextlib.contextmanager(generator)

        def prove() -> None:
            try:
                why = None if holds(patch) else "its self-test gave the wrong result"
            except Exception as error:
                why = describe(error)
            if why:
                raise CannotJudge(
                    f"kerntwin patches Triton to {purpose}, and that patch does not hold on triton "
                    f"{triton.__version__} ({why}). Install a version that noxfile.py pins, or upgrade kerntwin."
                )

        PROOFS[purpose] = prove
        prove_once = functools.cache(prove)

        @functools.wraps(generator)
        def checked(*args: object, **kwargs: object) -> AbstractContextManager[None]:
            prove_once()
            return patch(*args, **kwargs)

        return checked

    return decorate
