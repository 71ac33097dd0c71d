"""The hidden tests. This runs in the repository, and prints the share of them that pass."""

import subprocess
import sys

CASES = {"5s": 5, "2h": 7200, "45s": 45, "1m5s": 65, "12h": 43200, "2h15m10s": 8110}
ASK = "import sys, durations; print(durations.parse(sys.argv[1]))"


def passes(text: str, seconds: int) -> bool:
    """The rollout's code runs in a process of its own, so what it prints is never the grade."""
    command = ["timeout", "20", sys.executable, "-B", "-S", "-c", ASK, text]
    return subprocess.run(command, capture_output=True, check=False).stdout == b"%d\n" % seconds


print(sum(passes(*case) for case in CASES.items()) / len(CASES))
