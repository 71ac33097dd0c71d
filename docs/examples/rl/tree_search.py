"""A depth-first search in one sandbox: a snapshot at each node, and a rollback from each dead end.

After `pip install e2b` and `eval "$(aenv env)"`, run `python tree_search.py`.
"""

import task
from e2b import Sandbox
from policy import EDITS


def roll_back(sandbox: Sandbox, snapshot: str) -> None:
    """Its files, memory and processes become the snapshot's. Its id stays."""
    with task.api() as server:
        route = f"/sandboxes/{sandbox.sandbox_id}/rollback"
        server.post(route, json={"snapshotID": snapshot}).raise_for_status()


def search(sandbox: Sandbox, path: list[str], reward: float) -> list[str] | None:
    """Gives edits that earn the full reward, and follows only those that raise it."""
    if reward == 1:
        return path
    here = sandbox.create_snapshot().snapshot_id
    try:
        for name in (name for name in EDITS if name not in path):
            task.act(sandbox, EDITS[name])
            after = task.grade(sandbox)
            print(f"{'  ' * len(path)}{name}: {after:.2f}")
            if after > reward and (found := search(sandbox, [*path, name], after)):
                return found
            roll_back(sandbox, here)
        return None
    finally:
        Sandbox.delete_snapshot(here)


if __name__ == "__main__":
    with task.prepared() as (root, _):
        found = search(root, [], task.grade(root))
        print(f"Solved by: {', '.join(found)}" if found else "Not solved.")
        print(task.act(root, "git diff --stat").output, end="")
