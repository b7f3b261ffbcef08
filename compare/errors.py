"""The two ways in which a run ends without a verdict."""


class BadInput(ValueError):
    """A name, an option or a file that cannot be used. The command exits with 2."""


class CannotJudge(RuntimeError):
    """This machine cannot do what was asked. The command exits with 3."""


def describe(error: BaseException) -> str:
    """An exception and its root cause, short enough for a row."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    text = f"{type(cause).__name__}: {cause}".strip().removesuffix(":")
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"
