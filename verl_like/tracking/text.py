"""Users' text and the run's numbers, in the form in which the console shows them."""

import math
import re

from verl_like.errors import excerpt, printable

_LIKE_A_STEP_LINE = re.compile(r"step:(?=\d+ - )")
MOST_CHARACTERS = 600
MOST_LINES = 8


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n")


def quoted(label: str, text: object) -> str:
    """Shortened, and behind a margin, so that no part of it can pass for one of the console's own lines."""
    lines = _LIKE_A_STEP_LINE.sub("step: ", excerpt(str(text), MOST_CHARACTERS)).split("\n")
    if len(lines) > MOST_LINES + 1:
        kept = MOST_LINES // 2
        lines = [*lines[:kept], f"[... {len(lines) - 2 * kept} lines left out ...]", *lines[-kept:]]
    return f"{label:>10} | " + f"\n{'':>10} | ".join(lines)


def number(value: float | None) -> str:
    """About three significant digits, in at most eight characters."""
    if value is None:
        return "-"
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    size = abs(value)
    if size < 0.001 or size >= 10**7:
        return f"{value:.1e}"
    if size >= 100:
        return f"{value:.0f}"
    if size >= 10:
        return f"{value:.1f}"
    if size >= 1:
        return f"{value:.2f}"
    return f"{value:.3f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{seconds:02}s"
    return f"{seconds}s"
