"""Holding Ctrl-C back while several arrays change together."""

from __future__ import annotations

# The C module itself. The wrapper in `signal` takes ten times as long, to convert to enums.
import _signal  # type: ignore[import-not-found]
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jitops._core.untraced import eagerly

F = TypeVar("F", bound=Callable[..., Any])


def uninterrupted(function: F) -> F:
    """Have a Ctrl-C during `function` take effect when it has returned."""

    def whole(args: Any, options: Any) -> Any:
        held: list[tuple[Any, ...]] = []
        handler = _signal.getsignal(_signal.SIGINT)
        try:
            if callable(handler):
                _signal.signal(_signal.SIGINT, lambda *details: held.append(details))
        except ValueError:  # not the main thread, which alone is interrupted
            handler = None
        try:
            return function(*args, **options)
        finally:
            if callable(handler):
                _signal.signal(_signal.SIGINT, handler)
                if held:
                    handler(*held[0])

    return cast(
        F, functools.wraps(function)(lambda *args, **options: eagerly(whole, args, options))
    )
