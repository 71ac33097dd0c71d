"""Taking samples of two sides in turn, and making a row of them."""

import math
import statistics
import time
from pathlib import Path

WINDOW, LONGEST_WAIT = 0.15, 5


class NotMeasurableError(Exception):
    """A row cannot be measured on this host. The message says why."""


def busy_seconds():
    """Of the CPUs and the disks. Not by iowait, which includes all the time that ublk is idle."""
    ticks = [int(it) for it in Path("/proc/stat").read_text().split(maxsplit=9)[1:9]]
    idle, iowait = ticks[3:5]
    disks = [it for it in Path("/sys/block").iterdir() if not it.name.startswith("ublk")]
    disk_milliseconds = sum(int((it / "stat").read_text().split()[9]) for it in disks)
    return (sum(ticks) - idle - iowait) / 100 + disk_milliseconds / 1000


def await_calm():
    """So that neither side pays for the other's clean-up."""
    deadline, calm = time.monotonic() + LONGEST_WAIT, 0
    while calm < 2 and time.monotonic() < deadline:
        before = busy_seconds()
        time.sleep(WINDOW)
        calm = calm + 1 if busy_seconds() - before < WINDOW / 3 else 0


def timed(work, *arguments, wait=await_calm):
    """Gives its milliseconds and its result."""
    wait()
    start = time.perf_counter()
    result = work(*arguments)
    return (time.perf_counter() - start) * 1000, result


def interleave(count, ours, baseline, warm_up=1):
    """Each side goes first in every other round. The rounds that warm caches are not kept."""
    samples = {ours: [], baseline: []}
    for number in range(count + warm_up):
        for side in [ours, baseline][:: 1 if number % 2 else -1]:
            samples[side].append(side())
    return samples[ours][warm_up:], samples[baseline][warm_up:]


def row(unit, ours, baseline, **notes):
    made = {"unit": unit, "notes": notes}
    for side, samples in {"ours": ours, "baseline": baseline}.items():
        made[side], made[f"{side}_samples"] = statistics.median(samples), len(samples)
        made[f"{side}_p99"] = sorted(samples)[math.ceil(len(samples) * 0.99) - 1]
    return made | {"ratio": made["ours"] / made["baseline"]}
