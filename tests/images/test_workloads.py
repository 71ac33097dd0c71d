"""What people run on templates: Harbor, and Docker inside a sandbox."""

import json
import os
import shutil

import pytest
from e2b import Template

from harness.clients import run
from harness.guest import create, each, fork, sh

TASK = {
    "instruction.md": "Sort the lines of /app/words into /app/sorted.",
    "task.toml": 'version = "1.0"\n[environment]\ncpus = 1\nmemory_mb = 512\n',
    "environment/words": "pear\napple\nfig\n",
    "environment/Dockerfile": """FROM {image}
ENV ORDER=--reverse
WORKDIR /app
COPY words .
RUN test -s words
CMD ["/bin/bash"]
""",
    "tests/test.sh": """#!/bin/bash
[ "$(echo $(cat /app/sorted))" = "pear fig apple" ] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
""",
}


def test_harbor_rewards_a_solution_and_not_doing_nothing(
    server, debian, bare_environment, tmp_path
):
    harbor = os.environ.get("AENV_HARBOR") or shutil.which("harbor")
    if not harbor:
        pytest.skip("there is no `harbor` in AENV_HARBOR or on PATH")
    variables = bare_environment | server.sdk_variables
    variables |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    for solution, reward in [("sort $ORDER words >sorted", 1), ("true", 0)]:
        task, jobs = tmp_path / f"task{reward}", tmp_path / f"jobs{reward}"
        for name, text in (TASK | {"solution/solve.sh": f"#!/bin/bash\n{solution}\n"}).items():
            (task / name).parent.mkdir(parents=True, exist_ok=True)
            (task / name).write_text(text.replace("{image}", debian))
        run([harbor, "run", "-p", task, "-a", "oracle", "-e", "e2b", "-o", jobs, "-y"], variables)
        [trial] = [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]
        assert trial["exception_info"] is None
        assert trial["verifier_result"]["rewards"] == {"reward": reward}


CONTAINERS = """
mkdir -p /root/image/bin && cp /bin/busybox /root/image/bin
tar -C /root/image -c . | docker import - small
docker network create inner
docker run -d --network inner --name web -p 8080:80 small busybox sh -c \
  'busybox cat /proc/sys/kernel/random/uuid >/id; exec busybox httpd -f'
docker run -d --network inner --name client small busybox sleep 100000
"""
ASK = "until docker exec client busybox wget -qO- http://web/id; do sleep 1; done"


def test_docker_runs_two_containers_that_talk_and_survive_a_fork(server, clients, registry, layout):
    if not sh(create(), "uname -r").endswith("-aenv"):
        pytest.skip("only the tuned kernel runs Docker: see `cargo xtask kernel`")
    image = layout.image(layout.empty, (clients / "docker.tar").read_bytes())
    template = Template().from_image(registry.push(image, "docker:1"))
    Template.build(template.set_start_cmd("dockerd", "docker info"), "docker", memory_mb=1024)

    parent = create("docker")
    sh(parent, f"set -e; {CONTAINERS}")
    identity = sh(parent, ASK)
    assert len(identity) == 36
    assert each(lambda it: sh(it, ASK), [parent, *fork(parent, 2)]) == [identity] * 3
    assert sh(parent, "busybox wget -qO- http://127.0.0.1:8080/id") == identity
    assert sh(parent, "grep -w fuse /proc/filesystems; test -c /dev/fuse").split() == [
        "nodev",
        "fuse",
    ]
