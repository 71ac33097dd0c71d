"""Prepare a sandbox once, fork it while it runs, and try a different fix in each child.

This uses nothing but E2B's official SDK. Run it with `cargo xtask demo`, or against a server of
your own after `eval "$(aenv env)"`.
"""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from e2b import Sandbox

T = TypeVar("T")

# The task: `middle` should give the number halfway between two others. Each child tries one action.
ACTIONS = [
    *(f"(a {sign} b) {scale}" for sign in "+-*" for scale in ["/ 2", "// 2", "* 2", "% 2"]),
    *["a + (b - a) / 2", "a + b / 2", "max(a, b)", "min(a, b)"],
]

# The grader's cases and its count of attempts exist only in its memory.
GRADER = """
import os, random, runpy, socket
cases = [(random.randrange(100), random.randrange(1, 100)) for _ in range(100)]
attempts = 0
server = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while True:
    with server.accept()[0] as peer:
        attempts += 1
        middle = runpy.run_path("repo/middle.py")["middle"]
        passed = sum(middle(a, b) == (a + b) / 2 for a, b in cases)
        peer.sendall(f"{passed} {attempts} {os.getpid()}\\n".encode())
"""

MAKE_REPOSITORY = """
git init --quiet repo && cd repo
git config user.name agent && git config user.email agent@localhost
printf 'def middle(a, b):\\n    return 0\\n' > middle.py
git add . && git commit --quiet --message 'Start the task'
"""

ACT = """
printf 'def middle(a, b):\\n    return %s\\n' "$ACTION" > repo/middle.py
git -C repo commit --quiet --all --message "Try $ACTION"
"""

GRADE = "git -C repo rev-parse --short HEAD; read -r grade < /dev/tcp/127.0.0.1/7000; echo $grade"


@dataclass
class Grade:
    commit: str
    passed: int
    attempt: int
    grader_pid: int


def grade(sandbox: Sandbox, action: str | None = None) -> Grade:
    script = ACT + GRADE if action else GRADE
    commit, *numbers = sandbox.commands.run(script, envs={"ACTION": action or ""}).stdout.split()
    return Grade(commit, *map(int, numbers))


def timed(work: Callable[[], T]) -> tuple[T, str]:
    start = time.perf_counter()
    return work(), f"{(time.perf_counter() - start) * 1000:.0f} ms"


def prepare(sandbox: Sandbox) -> Grade:
    sandbox.commands.run(MAKE_REPOSITORY)
    sandbox.files.write("grader.py", GRADER)
    grader = sandbox.commands.run("exec python3 grader.py", background=True, timeout=0)
    next(iter(grader))  # It prints once it listens.
    grader.disconnect()
    return grade(sandbox)


def fork(parent: Sandbox, clean_up: ExitStack) -> list[Sandbox]:
    results = parent.fork(count=len(ACTIONS))
    children = [clean_up.enter_context(each) for each in results if isinstance(each, Sandbox)]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return children


def main(clean_up: ExitStack) -> None:
    parent, took = timed(Sandbox.create)
    clean_up.enter_context(parent)
    print(f"Created {parent.sandbox_id} in {took}.")

    start, took = timed(lambda: prepare(parent))
    print(f"Prepared a git repository and a running grader (pid {start.grader_pid}) in {took}.")

    children, took = timed(lambda: fork(parent, clean_up))
    print(f"Forked {len(children)} children in {took}.\n")

    rollouts = [partial(grade, *pair) for pair in zip(children, ACTIONS, strict=True)]
    with ThreadPoolExecutor(len(rollouts)) as pool:
        results = list(pool.map(timed, rollouts))
    row = "{:22}{:18}{:9}{:>7}{:>12}{:>9}{:>10}".format
    print(row("sandbox", "action", "commit", "reward", "grader pid", "attempt", "time"))
    for child, action, (got, took) in zip(children, ACTIONS, results, strict=True):
        reward = f"{got.passed / 100:.2f}"
        print(row(child.sandbox_id, action, got.commit, reward, got.grader_pid, got.attempt, took))

    after = grade(parent)
    assert (after.commit, after.attempt) == (start.commit, 2)
    print(
        f"\nThe parent saw none of that: it is at {after.commit}, and at attempt {after.attempt}."
    )

    best, (before, _) = max(zip(children, results, strict=True), key=lambda pair: pair[1][0].passed)
    print(f"Paused the best child, {best.sandbox_id}, in {timed(best.pause)[1]}.")
    took = timed(best.connect)[1]
    after = grade(best)
    assert (after.commit, after.attempt) == (before.commit, 3)
    print(f"Resumed it in {took}: it is at {after.commit}, and at attempt {after.attempt}.")

    print(f"Deleted all {len(children) + 1} sandboxes in {timed(clean_up.close)[1]}.")


if __name__ == "__main__":
    # Without these the SDK would talk to E2B's cloud.
    if not (os.environ.get("E2B_API_URL") and os.environ.get("E2B_SANDBOX_URL")):
        sys.exit('Point the SDK at your server first: eval "$(aenv env)"')
    with ExitStack() as stack:
        main(stack)
