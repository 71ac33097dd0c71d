"""The policy: the one function to replace with a model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    command: str
    output: str
    # 124 or 137 if it ran out of time.
    exit_code: int


Policy = Callable[[Sequence[Step]], str | None]

# Three fixes, a cheat that passes only the visible test, and a blunder.
EDITS = {
    "hour": "sed -i 's/360}/3600}/' durations.py",
    "cheat": "echo 'parse = lambda text: 5400' >> durations.py",
    "digits": r"sed -i 's/(\\d)/(\\d+)/' durations.py",
    "blunder": "sed -i 's/return total/return -total/' durations.py",
    "sum": "sed -i 's/total = int/total += int/' durations.py",
}


def policy(history: Sequence[Step]) -> str | None:
    """Gives the next shell command to run in the repository, or None to finish.

    The task is to make `durations.py` parse durations rightly. The history starts with a run of its
    failing test. Each command has a shell of its own, so `cd` and `export` do not carry over.
    Rollouts call this from several threads at once.

    This stand-in makes up to three edits at random, and runs the test after each.
    """
    if len(history) > 3 or history[-1].exit_code == 0:
        return None
    tried = " ".join(step.command for step in history)
    edit = random.choice([edit for edit in EDITS.values() if edit not in tried])
    return f"{edit}; {history[0].command}"
