"""Durations such as `1h30m`."""

import re

SECONDS = {"s": 1, "m": 60, "h": 360}


def parse(text: str) -> int:
    """Gives the number of seconds in a duration."""
    total = 0
    for count, unit in re.findall(r"(\d)([smh])", text):
        total = int(count) * SECONDS[unit]
    return total
