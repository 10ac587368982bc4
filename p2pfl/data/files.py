"""What every reader of files needs. It imports no torch, so that tables can be read without it."""

from collections.abc import Iterator
from contextlib import contextmanager

from p2pfl.errors import BadInput


@contextmanager
def reading(name: object, kind: str) -> Iterator[None]:
    """Turns a parser's failure into one line. On a damaged file they raise errors of a dozen types."""
    try:
        yield
    except BadInput:
        raise
    except (MemoryError, PermissionError) as error:
        raise BadInput(f"{name} cannot be read: {error}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise BadInput(f"{name} is truncated, corrupt or not {kind} ({cause})") from error
