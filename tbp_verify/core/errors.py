"""The exception for invalid input."""

import traceback
from pathlib import Path

from tbp_verify.core.formatting import escape_unprintable

_MAX_MESSAGE_LENGTH = 200


class InputError(ValueError):
    """Invalid input. The message is one line that names the cause."""


def describe_exception(error: BaseException) -> str:
    """Return the type, message and location of an exception from a user's code, in one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).strip().partition("\n")[0][:_MAX_MESSAGE_LENGTH]
    return escape_unprintable(
        f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"
    )
