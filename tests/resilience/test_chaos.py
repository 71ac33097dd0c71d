"""Clients do random things while what serves them is killed at random moments.

The seed fixes each client's choices and the killer's. How they interleave is up to the machine.
"""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from model import SEED, CutOffError, Model, make_seed

from harness import guest, host, wait_for

CLIENTS, MOST_SANDBOXES, MOST_SNAPSHOTS = 3, 3, 2


class Client:
    def __init__(self, model, chance):
        self.model, self.chance = model, chance
        self.begun, self.done = 0, Counter()

    def choices(self):
        """Each operation that can be done now, with its weight and its arguments."""
        model, pick = self.model, self.chance.choice
        boxes, names = list(model.boxes), list(model.snapshots)
        has_room = len(boxes) < MOST_SANDBOXES
        if has_room:
            yield 2, model.create, pick([SEED, *names])
        if running := model.in_state("running"):
            yield 6, model.write, pick(running)
            yield 3, model.pause, pick(running)
        if paused := model.in_state("paused"):
            yield 4, model.resume, pick(paused)
        if names:
            yield 1, model.delete_snapshot, pick(names)
        if boxes:
            yield len(boxes) / 2, model.delete, pick(boxes)
            if has_room:
                yield 3, model.fork, pick(boxes), pick([1, 2])
            if len(names) < MOST_SNAPSHOTS:
                yield 2, model.snapshot, pick(boxes)
            if names:
                yield 1, model.roll_back, pick(boxes), pick(names)

    def play(self, over):
        while not over.is_set():
            choices = list(self.choices())
            _, operation, *arguments = self.chance.choices(choices, [it[0] for it in choices])[0]
            self.begun += 1
            try:
                operation(*arguments)
                self.done["answered"] += 1
            except CutOffError:
                self.done[f"{operation.__name__} cut off"] += 1
            self.model.audit()


class Scribbler:
    """A guest whose I/O never stops, so that each kill meets some that is under way."""

    def __init__(self):
        parent = guest.create()
        parent.files.write("scribble.py", Path(__file__).with_name("scribble.py").read_text())
        job = parent.commands.run("python3 -S scribble.py", background=True, stdin=True, timeout=0)
        next(iter(job))
        job.disconnect()
        # The child's memory is read from the storage process, page by page.
        (self.sandbox,) = guest.fork(parent, 1)
        parent.kill()
        self.job = self.sandbox.commands.connect(job.pid, timeout=0)
        self.job.send_stdin("start\n")

    def finish(self):
        self.job.close_stdin()
        return int(self.job.wait().stdout)


def kill_server(server, chance, kills):
    server.end(signal.SIGKILL)
    kills["server"] += 1
    if chance.random() < 0.2:
        server.spawn()
        threading.Event().wait(chance.uniform(0, 0.5))
        server.end(signal.SIGKILL)
        kills["starting server"] += 1
    server.start()


def kill_something(server, chance, kills):
    """Some of the other kills are followed by the server's, before it can have dealt with them."""
    victims = {"storage": [server.storage()], "VMM": list(server.vmms()), "server": []}
    (kind,) = chance.choices([*victims, "storage and holder"], [1, 2, 2, 1])
    if kind == "storage and holder":
        server.kill_storage_and_holder()
        kills[kind] += 1
    elif pids := [pid for pid in victims[kind] if pid]:
        with suppress(ProcessLookupError):
            os.kill(chance.choice(pids), signal.SIGKILL)
            kills[kind] += 1
    if kind == "server" or chance.random() < 0.25:
        kill_server(server, chance, kills)


def kill_storage(server, chance, kills):
    """Some kills are of a storage process that is just taking over."""
    storage = wait_for("a storage process", server.storage)
    host.kill([storage])
    kills["storage"] += 1
    wait_for("the next one", lambda: server.storage() not in [storage, None])
    if chance.random() < 0.2:
        kill_storage(server, chance, kills)


def run(server, options, kill, excuses):
    make_seed()
    chance, over, kills = random.Random(options.seed), threading.Event(), Counter()
    clients = [
        Client(Model(server, f"client{n}", excuses), random.Random(f"{options.seed} {n}"))
        for n in range(CLIENTS)
    ]

    def await_operations(more):
        goal = sum(client.begun for client in clients) + more
        wait_for(
            "the clients to go on",
            lambda: sum(it.begun for it in clients) >= goal or any(it.done() for it in playing),
        )

    with ThreadPoolExecutor(CLIENTS) as pool:
        playing = [pool.submit(client.play, over) for client in clients]
        try:
            while kills.total() < options.kills and not any(it.done() for it in playing):
                await_operations(chance.randint(1, 10))
                over.wait(chance.uniform(0, 0.3))
                kill(server, chance, kills)
        finally:
            over.set()
    for client, played in zip(clients, playing, strict=True):
        played.result()
        # Those that were lost at the very end are found before any is opened.
        client.model.audit()
        client.model.open_everything()
    done = sum((client.done for client in clients), Counter())
    losses = sum((client.model.losses for client in clients), Counter())
    assert done["answered"]
    assert losses["vmm_crash"] <= kills["VMM"]
    assert kills["storage and holder"] or not losses["storage_failure"] + losses["node_lost"]
    return f"seed {options.seed}: kills {dict(kills)}; operations {dict(done)}; lost {dict(losses)}"


@pytest.fixture(autouse=True)
def _with_a_pool(server):
    pool = "[pool]\nspares_per_template = 1\nmax_spares = 2\nstandby_vmms = 1\nmax_lingering = 2"
    with server.configured(pool):
        yield
    # A collection removes the empty folders that a killed server has left once they are a day old.
    for folder in server.home.glob("repository/*/*/"):
        for path in [*folder.glob("*#*"), folder]:
            with suppress(FileNotFoundError):
                os.utime(path, (0, 0))


def test_killing_the_server_loses_nothing(server, pytestconfig, report):
    report(run(server, pytestconfig.option, kill_server, excuses=[]))


def test_killing_the_storage_process_loses_nothing(server, pytestconfig, report):
    scribbler = Scribbler()
    report(run(server, pytestconfig.option, kill_storage, excuses=[]))
    report(f"meanwhile a guest wrote and verified {scribbler.finish()} blocks")
    assert server.detail(scribbler.sandbox)["sound"]


def test_killing_storage_and_vmms_too_loses_nothing_durable(server, pytestconfig, report):
    # A server that finds neither a VM nor its disk cannot tell that from a host that went down.
    excuses = ["vmm_crash", "storage_failure", "node_lost"]
    report(run(server, pytestconfig.option, kill_something, excuses))
