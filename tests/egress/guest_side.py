"""What the tests of egress have a guest do."""

import json

from harness import wait_for
from harness.guest import sh

EVERYTHING = ["0.0.0.0/0"]
# Each exchange is on a connection of its own, whose pieces are sent one by one.
EXCHANGE = """
import json, os, socket, time
def exchange(host, port, *pieces):
    try:
        with socket.create_connection((host, port)) as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for piece in pieces:
                peer.sendall(piece.encode("latin-1"))
                time.sleep(0.1)
            return peer.recv(65536).decode("latin-1").split("\\r\\n")[0]
    except ConnectionError:
        return "refused"
print(json.dumps([exchange(*it) for it in json.loads(os.environ["EXCHANGES"])]))
"""


def only(*allowed, **more):
    return {"deny_out": EVERYTHING, "allow_out": list(allowed), **more}


def rule(host, **headers):
    return {host: [{"transform": {"headers": headers}}]}


def curl(sandbox, *commands, **options):
    """What curl prints for each list of arguments, or `refused` if it gets no answer."""
    script = "; ".join(
        f"{{ curl -s {it} || echo refused; }} | tr -d '\\n'; echo" for it in commands
    )
    return sh(sandbox, script, **options).splitlines()


def exchanges(sandbox, *each):
    """The first line of the answer to each `(host, port, piece, ...)`."""
    variables = {"EXCHANGES": json.dumps(each), "PROGRAM": EXCHANGE}
    return json.loads(sh(sandbox, 'python3 -Sc "$PROGRAM"', envs=variables))


def refusals(server, sandbox):
    log = server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    return [it["message"] for it in log if it["fields"]["logger"] == "network"]


def await_refusal(server, sandbox, text):
    wait_for(text, lambda: any(text in it for it in refusals(server, sandbox)))
