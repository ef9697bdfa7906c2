"""Let a search run the parts of a rule that take no choices only once, and not for every candidate."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from tilesched.schedule.schedule import Schedule

F = TypeVar("F", bound=Callable[..., Any])


def memoised(part: F) -> F:
    """Mark `part(s, ...)` as a pure function of the program and its other arguments, which are compared by identity.

    A search then reuses the steps and the result of any call that made no choice, so callers must not alter the result.
    """

    @wraps(part)
    def run(s: Schedule, *arguments: Any) -> Any:
        return s._run(part, arguments)

    return cast(F, run)
