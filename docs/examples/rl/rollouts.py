"""One group of rollouts on one task, with the rewards and advantages that a trainer needs.

After `pip install e2b` and `eval "$(aenv env)"`, run `python rollouts.py`.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import task
from e2b import Sandbox
from policy import Policy, Step, policy

GROUP, MAX_STEPS, ATTEMPTS = 8, 10, 3


@dataclass
class Rollout:
    history: list[Step]
    # None if the platform disturbed it. Such a rollout is never trained on, not even as a failure.
    reward: float | None
    note: str = ""


def roll_out(policy: Policy, start: Step, child: Sandbox | Exception) -> Rollout:
    history = [start]
    try:
        with task.watched(child) as sandbox:
            while len(history) <= MAX_STEPS and (command := policy(history)) is not None:
                history.append(task.act(sandbox, command))
            return Rollout(history, task.grade(sandbox))
    except task.BrokenByPolicy as cause:
        return Rollout(history, 0.0, f"broke its machine: {cause}")
    except task.InfrastructureFault as cause:
        return Rollout(history, None, f"infrastructure fault: {cause}")


def sample(policy: Policy, parent: Sandbox, start: Step, size: int) -> list[Rollout]:
    """Forks a group, and forks again for each rollout that the platform disturbed."""
    rollouts: list[Rollout] = []
    for _ in range(ATTEMPTS):
        if missing := size - sum(each.reward is not None for each in rollouts):
            with ThreadPoolExecutor(missing) as pool:
                rollouts += pool.map(partial(roll_out, policy, start), task.fork(parent, missing))
    return rollouts


def report(rollouts: list[Rollout]) -> None:
    """An advantage is a reward's distance from its group's mean, in standard deviations."""
    rewards = [each.reward for each in rollouts if each.reward is not None] or [0.0]
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1.0
    row = "{:>7}{:>7}{:>8}{:>11}  {}".format
    print(row("rollout", "steps", "reward", "advantage", "").rstrip())
    for number, each in enumerate(rollouts):
        figures = ["-", "-"]
        if each.reward is not None:
            figures = [f"{each.reward:.2f}", f"{(each.reward - mean) / spread:+.2f}"]
        print(row(number, len(each.history) - 1, *figures, each.note).rstrip())


def main(policy: Policy, size: int) -> None:
    with task.prepared() as (parent, start):
        print(f"The task starts with: {start.output.splitlines()[-1]}")
        report(sample(policy, parent, start, size))


if __name__ == "__main__":
    main(policy, GROUP)
