"""Volumes, with the fields that the SDKs lack."""

from types import SimpleNamespace

from e2b import Volume

from harness.guest import connect


def new_volume(server, name, **fields):
    made = server.api.post("/volumes", json={"name": name, **fields}).raise_for_status().json()
    return Volume.connect(made["volumeID"])


def request_sandbox(server, *mounts, **fields):
    """Each mount is a name and a path, and perhaps whether it is read-only. Returns the response."""
    mounts = [dict(zip(["name", "path", "readOnly"], mount, strict=False)) for mount in mounts]
    body = {"templateID": "base", "timeout": 3600, "volumeMounts": mounts, **fields}
    return server.api.post("/sandboxes", json=body)


def create_with(server, *mounts, **fields):
    made = request_sandbox(server, *mounts, **fields)
    assert made.status_code == 201, made.text
    return connect(SimpleNamespace(sandbox_id=made.json()["sandboxID"]))


def mounts_in(detail):
    """The access of each of a sandbox's volumes by its path, or what became of its writes."""
    return {it["path"]: it.get("writeBack", it["access"]) for it in detail["volumeMounts"]}
