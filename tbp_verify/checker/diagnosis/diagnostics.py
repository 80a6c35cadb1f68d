"""The result of a diagnostic experiment, independent of its message."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Diagnostic(NamedTuple):
    """An observed symptom or a confirmed cause."""

    signature: str  # as in `Verdict.signatures`
    blocks: Sequence[str]
    data: Mapping[str, Any] = frozendict()  # the values that the signature's message shows
