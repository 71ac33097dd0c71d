"""A client that knows what each of its sandboxes and snapshots must hold.

A content is the number of the last write to each of the ledger's pages. An operation that is cut
off may or may not have happened, so the model keeps sets of what is possible. Each operation
widens them before its request and narrows them after the answer, and an audit narrows them to what
it finds. Whatever is found outside them fails the test.
"""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import httpx
import ledger

from harness import guest, wait_for

SEED, BLANK = "ledger:default", (0,) * ledger.PAGES
FOR_A_DAY = {"timeout": 86400}


def make_seed():
    """Takes the snapshot `SEED`, in which the ledger runs."""
    sandbox = guest.create()
    sandbox.files.write("ledger.py", Path(ledger.__file__).read_text())
    job = guest.start(sandbox, "exec python3 -S ledger.py")
    assert next(iter(job))[0].startswith("listening")
    job.disconnect()
    guest.snapshot(sandbox, SEED)
    sandbox.kill()


class CutOffError(Exception):
    """A request got no answer, or one that a fault excuses."""


@dataclass
class Box:
    contents: set
    durable: set
    """What a restore may bring back."""
    inherited: set = field(default_factory=set)
    """What a child's restore may also bring back, if its node is lost before its fork is synced."""
    states: set = field(default_factory=lambda: {"running"})

    def saved(self):
        self.durable, self.inherited = set(self.contents), set()


@dataclass
class Snapshot:
    content: tuple
    exists: set


class Model:
    def __init__(self, server, name, excuses=()):
        """`excuses` are the reasons for which a running sandbox may be lost."""
        self.api, self.name, self.excuses = server.api, name, excuses
        self.boxes, self.snapshots = {}, {}
        # What a create or a fork that was cut off may have made.
        self.expected = []
        self.numbers, self.losses = count(1), Counter()

    def request(self, method, path, **options):
        try:
            answer = self.api.request(method, path, **options)
        except httpx.TimeoutException:
            raise
        except httpx.TransportError as error:
            raise CutOffError from error
        if self.excuses and answer.status_code in [404, 409, 500, 502, 503]:
            raise CutOffError(answer.text)
        assert answer.is_success, f"{method} {path}: {answer.text}"
        return answer.json() if answer.content else None

    def ask_guest(self, id_, method, path):
        headers = {"E2b-Sandbox-Id": id_, "E2b-Sandbox-Port": str(ledger.PORT)}
        return self.request(method, path, headers=headers)

    def content_of(self, name):
        return BLANK if name == SEED else self.snapshots[name].content

    def create(self, template=SEED):
        content = self.content_of(template)
        self.expected = [Box({content}, {content})]
        body = {"templateID": template, "metadata": {"owner": self.name}, **FOR_A_DAY}
        return self.welcome(self.request("POST", "/sandboxes", json=body)["sandboxID"])

    def fork(self, id_, children=2):
        box = self.boxes[id_]
        self.expected = [
            Box(set(box.contents), set(box.contents), box.durable | box.inherited)
            for _ in range(children)
        ]
        body = {"count": children, **FOR_A_DAY}
        for child in self.request("POST", f"/sandboxes/{id_}/fork", json=body):
            if "error" in child and self.excuses:
                raise CutOffError(child)
            self.welcome(child["sandbox"]["sandboxID"])

    def welcome(self, id_):
        assert self.expected, f"nobody asked for {id_}"
        self.boxes[id_] = self.expected.pop()
        return id_

    def write(self, id_):
        box, number = self.boxes[id_], next(self.numbers)
        (pages,) = map(list, box.contents)
        pages[number % ledger.PAGES] = number
        box.contents.add(tuple(pages))
        self.ask_guest(id_, "PUT", f"/{number}")
        box.contents = {tuple(pages)}

    def pause(self, id_):
        box = self.boxes[id_]
        box.states.add("paused")
        box.durable |= box.contents
        self.request("POST", f"/sandboxes/{id_}/pause")
        box.states = {"paused"}
        box.saved()

    def resume(self, id_):
        self.boxes[id_].states.add("running")
        self.request("POST", f"/sandboxes/{id_}/resume", json=FOR_A_DAY)
        self.boxes[id_].states = {"running"}

    def snapshot(self, id_):
        box, name = self.boxes[id_], f"{self.name}-{next(self.numbers)}:default"
        self.snapshots[name] = Snapshot(*box.contents, exists={True, False})
        box.durable |= box.contents
        self.request("POST", f"/sandboxes/{id_}/snapshots", json={"name": name})
        self.snapshots[name].exists = {True}
        box.saved()
        return name

    def roll_back(self, id_, name):
        box, content = self.boxes[id_], self.content_of(name)
        box.contents.add(content)
        box.durable.add(content)
        self.request("POST", f"/sandboxes/{id_}/rollback", json={"snapshotID": name})
        box.contents = {content}
        box.saved()

    def delete(self, id_):
        self.boxes[id_].states.add("killed")
        self.request("DELETE", f"/sandboxes/{id_}")
        del self.boxes[id_]

    def delete_snapshot(self, name):
        self.snapshots[name].exists.add(False)
        self.request("DELETE", f"/templates/{name}")
        del self.snapshots[name]

    def in_state(self, state):
        return [id_ for id_, box in self.boxes.items() if box.states == {state}]

    def check(self, id_):
        """Reads a running guest's memory and disk."""
        box = self.boxes[id_]
        memory, disk, cache = self.ask_guest(id_, "GET", "/")
        assert memory == disk == cache, f"{id_} is torn"
        fits = {it for it in box.contents if [zlib.crc32(ledger.page(n)) for n in it] == memory}
        assert fits, f"{id_} holds none of {box.contents}"
        box.contents = fits

    def audit(self):
        """Compares everything with the server, as often as it takes to get through."""

        def attempt():
            try:
                self.audit_sandboxes()
                self.audit_snapshots()
            except CutOffError:
                return False
            return True

        wait_for(f"an audit of {self.name}", attempt)

    def audit_sandboxes(self):
        listed = self.request("GET", "/v2/sandboxes", params={"metadata": f"owner={self.name}"})
        states = {it["sandboxID"]: it["state"] for it in listed}
        for id_ in states.keys() - self.boxes.keys():
            self.welcome(id_)
        for id_, box in list(self.boxes.items()):
            if id_ in states:
                assert states[id_] in box.states, f"{id_} is {states[id_]}, not {box.states}"
                box.states = {states[id_]}
            else:
                self.account_for(id_)
        for id_ in self.in_state("running"):
            self.check(id_)
        self.expected = []

    def account_for(self, id_):
        box, ended = self.boxes[id_], self.request("GET", f"/ended-sandboxes/{id_}")
        if ended["endReason"] == "killed" and "killed" in box.states:
            del self.boxes[id_]
            return
        assert ended["endReason"] in self.excuses and ended["blame"] == "infrastructure", ended
        assert "running" in box.states, f"a paused sandbox was lost: {ended}"
        assert "restorePoint" in ended, ended
        if ended["endReason"] == "node_lost":
            box.durable |= box.inherited
        box.states, box.contents = {"running"}, set(box.durable)
        self.request("POST", f"/sandboxes/{id_}/restore", json=FOR_A_DAY)
        self.losses[ended["endReason"]] += 1

    def audit_snapshots(self):
        names = {it["snapshotID"] for it in self.request("GET", "/snapshots")}
        assert {it for it in names if it.startswith(f"{self.name}-")} <= self.snapshots.keys()
        for name, snapshot in list(self.snapshots.items()):
            assert (name in names) in snapshot.exists, f"the snapshot {name} was lost"
            snapshot.exists = {True}
            if name not in names:
                del self.snapshots[name]

    def open_everything(self):
        """Reads what paused sandboxes and snapshots hold too, and deletes it all."""
        self.audit()
        for id_ in list(self.boxes):
            if id_ in self.in_state("paused"):
                self.resume(id_)
            self.check(id_)
            self.delete(id_)
        for name in list(self.snapshots):
            self.check(id_ := self.create(name))
            self.delete(id_)
            self.delete_snapshot(name)
