"""Telling a reward function that lacks a column from one that stumbled over the response."""

import inspect
import linecache
import re
import traceback
from typing import Any

# Such as `extra_info["level"]` or `kwargs["meta"][0]["level"]`. No part of it can be computed from the response.
_FIXED_LOOKUP = re.compile(r"""(\w+)(?:\[(?:\d+|i|"[^"]*"|'[^']*')\])*\[(?:"[^"]*"|'[^']*')\]""")


def failed_lookup(error: BaseException, arguments: list[Any]) -> str | None:
    """The expression that raised `error`, if it looked up a fixed key in what the function was given."""
    if not isinstance(error, KeyError):
        return None
    lookup = _FIXED_LOOKUP.fullmatch(_last_expression(error))
    if lookup is None:
        return None
    # The first frame is ours, and the second is the function's.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    if not frames:
        return None
    given = list(arguments)
    for argument in arguments:
        if isinstance(argument, list):  # of a batch
            given += argument
    keywords_name = inspect.getargvalues(frames[0]).keywords
    if keywords_name:
        given.append(frames[0].f_locals.get(keywords_name))
    container = frames[-1].f_locals.get(lookup[1])
    if container is not None and any(container is value for value in given):
        return lookup[0]
    return None


def _last_expression(error: BaseException) -> str:
    """Empty if the source is not at hand, or the expression spans lines."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    if place.lineno is None or place.lineno != place.end_lineno:
        return ""
    line = linecache.getline(place.filename, place.lineno).encode()  # columns count bytes
    return line[place.colno : place.end_colno].decode(errors="replace")
