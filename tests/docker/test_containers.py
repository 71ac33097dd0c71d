"""Docker inside a sandbox, and templates of Compose projects."""

import pytest
from e2b import Template

from harness.contexts import write
from harness.guest import connect, create, each, fork, sh
from harness.world import PUBLIC, SILENT_PORT

# dockerd can start containerd itself, but gives it only 15 s, which an emulated guest may not meet.
START_DOCKER = """
containerd &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
exec dockerd
"""
CONTAINERS = """
mkdir -p /root/image/bin && cp /bin/busybox /root/image/bin
ln -s busybox /root/image/bin/sh && ln -s busybox /root/image/bin/nc
tar -C /root/image -c . | docker import - small
docker network create inner
docker run -d --network inner --name web -p 8080:80 small busybox sh -c \
  'busybox cat /proc/sys/kernel/random/uuid >/id; exec busybox httpd -f'
docker run -d --network inner --name client small busybox sleep 100000
"""
ASK = "until docker exec client busybox wget -qO- http://web/id; do sleep 1; done"
WAIT_FOR_THE_OUTSIDE = f"""
docker exec -d client sh -c 'busybox sleep 100000 | nc {PUBLIC} {SILENT_PORT}'
until docker exec client busybox netstat -tn | grep '{PUBLIC}.*ESTABLISHED'; do sleep 1; done
"""

COMPOSE = """services:
  db:
    image: services
    user: postgres
    command: [sh, /start-db.sh]
    volumes: ["./db/start.sh:/start-db.sh:ro"]
    healthcheck:
      test: psql -h db -c 'select from rows'
      interval: 5s
      timeout: 5m
      start_period: 30m
  web:
    build:
      context: web
      args: {GREETING: "${GREETING:?}"}
    image: site
    ports: ["127.0.0.1:8000:80"]
  agent:
    image: services
    command: sleep infinity
    working_dir: /srv
    environment: [PGHOST=db, PGUSER=postgres, PRICE=$$5, GREETING, "TYPO=${GRETING}"]
    env_file: agent.env
    volumes: ["${PWD}/shared:/shared", "${TASK}/data:/data", "/elsewhere:/elsewhere"]
    depends_on:
      db: {condition: service_healthy}
  job:
    image: site
    profiles: [jobs]
    user: daemon
    command: touch /shared/done
    volumes: ["./shared:/shared"]
"""
START_DB = """set -e
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
if [ ! -d /tmp/data ]; then
    cp -a /var/lib/postgresql/*/main /tmp/data
    echo 'host all all all trust' >/tmp/data/pg_hba.conf
    echo "listen_addresses = '*'" >/tmp/data/postgresql.conf
    echo "unix_socket_directories = '/tmp'" >>/tmp/data/postgresql.conf
    echo 'create table rows (name text)' | postgres --single -D /tmp/data postgres
fi
exec postgres -D /tmp/data
"""
PROJECT = {
    "compose.yaml": COMPOSE,
    "db/start.sh": START_DB,
    "web/Dockerfile": "FROM small\nARG GREETING\nCOPY . /www\nRUN echo $GREETING >/www/index.html\n"
    'CMD ["httpd", "-f", "-h", "/www"]',
    "web/.dockerignore": "private",
    "web/private": "",
    "agent.env": "FROM_FILE=$NAME",
    "data/given": "",
    ".env": "COMPOSE_PROFILES=jobs",
    "shared/": "",
    "solution.sh": "",
}
ROWS = "psql -Atc 'select name from rows order by name'"


def insert(sandbox, name):
    sh(sandbox, f"psql -c \"insert into rows values ('{name}')\"")


@pytest.fixture
def engine(aenv, engine_image):
    """Stands in for the image that a Compose template starts from."""
    aenv.run("pull", engine_image, "--as=debian:13-slim")
    return "debian:13-slim"


@pytest.mark.usefixtures("world")
def test_docker_runs_two_containers_that_talk_and_survive_a_fork(engine):
    template = Template().from_image(engine).set_start_cmd(START_DOCKER, "docker info")
    Template.build(template, "docker", memory_mb=1024)

    parent = create("docker")
    assert sh(parent, "docker info --format {{.Driver}}") == "overlay2"
    sh(parent, f"set -e; {CONTAINERS}")
    identity = sh(parent, ASK)
    assert len(identity) == 36
    sh(parent, WAIT_FOR_THE_OUTSIDE)
    children = fork(parent, 2)
    assert each(lambda it: sh(it, ASK), [parent, *children]) == [identity] * 3
    # The other end of that connection is not the child's, so it has been reset.
    sh(children[0], "while docker exec client busybox pidof nc; do sleep 1; done")
    assert sh(parent, "busybox wget -qO- http://127.0.0.1:8080/id") == identity


@pytest.mark.long
@pytest.mark.lab
def test_a_fork_of_a_compose_template_branches_every_service(
    server, aenv, engine, services_image, small_image, tmp_path
):
    aenv.run("pull", services_image, "--as=services")
    aenv.run("pull", small_image, "--as=small")
    project = write(tmp_path / "project", PROJECT)
    (project / "shared").chmod(0o777)
    aenv.variables |= {
        "GREETING": "hello",
        "NAME": "ann",
        "PWD": str(project),
        "TASK": str(project),
    }
    command = ["build", "--compose", project / "compose.yaml", "--main=agent", "--tag=shop"]
    log = aenv.run(*command, timeout=None).stderr.decode()
    assert 'warning: Compose says: The "GRETING" variable is not set' in log
    assert "warning: agent mounts /elsewhere of the sandbox's machine" in log
    assert "web, line 4, RUN echo" in log

    parent = create("shop", allow_internet_access=False)
    assert sh(parent, "echo $PWD $PRICE $GREETING $(ls /shared)") == "/srv $5 hello done"
    assert sh(parent, "echo $FROM_FILE $(ls /data)") == "ann given"
    assert sh(parent, "busybox wget -qO- http://web/") == "hello"
    assert sh(parent, "cat /sys/fs/cgroup/pids.max").isdigit()
    assert "give no path" in aenv.complaint("diff", "shop", parent.sandbox_id, "/etc")
    assert sh(parent, "busybox wget -qO- http://web/private; type dockerd; true") == ""
    parent.files.write("/srv/note", "text")
    assert sh(parent, "cat note") == "text"
    headers = {"E2b-Sandbox-Id": parent.sandbox_id, "E2b-Sandbox-Port": "8000"}
    assert server.api.get("/", headers=headers).text == "hello\n"
    assert (
        sh(parent, "find /var/lib/aenv -name '*.sh' -printf %f", envs={"AENV_IN_MACHINE": "1"})
        == "start.sh"
    )

    insert(parent, "parent")
    children = fork(parent, 4)
    for number, child in enumerate(children):
        insert(child, f"child{number}")
    assert [sh(it, ROWS).split() for it in children] == [[f"child{n}", "parent"] for n in range(4)]
    parent.pause()
    assert sh(connect(parent), ROWS) == "parent"

    saved = "\ufeff" + COMPOSE.replace("\n", "\r\n\r\n")
    write(project, {"compose.yaml": saved})
    assert aenv.run(*command, timeout=None).stderr.count(b"Nothing has changed") == 1


@pytest.mark.long
def test_a_compose_template_boots_and_its_mistakes_are_named(
    server, aenv, engine, small_image, tmp_path
):
    aenv.run("pull", small_image, "--as=small")
    command = ["build", "--compose", tmp_path / "project/compose.yaml", "--tag=a"]
    main = "services:\n  main:\n    image: small\n"
    stays = f"{main}    command: sleep 100000\n"
    works = 'exec 2>/dev/null; busybox timeout 40 sh -c "while :; do :; done"'
    for text, cause in [
        (f"{main}\n    imagee: a", "compose.yaml, line 5: services.main.imagee: this key is not"),
        (
            f"{main}    build:\n      ssh: [default]",
            "line 5: services.main.build.ssh: this key is not",
        ),
        (
            f"{main}    volumes: [../up:/up]",
            "line 4: services.main.volumes: it is outside the folder",
        ),
        (f"{main}    platform: linux/arm64", "line 4: services.main.platform: sandboxes are"),
        (f"{main}   command: a", "Compose says: yaml: line"),
        ("services: {a: {image: small}, b: {image: small}}", "with --main: one of a, b"),
        (f"{main}    command: 'true'", "the service main has exited: give it a command"),
        (
            f"{stays}  db: {{image: small, restart: always, command: sh -c 'sleep 12; exit 3'}}",
            "the service db keeps failing",
        ),
        # It has no health check, and works for a while before it fails.
        (
            f"{stays}  db: {{image: small, command: [sh, -c, '{works}; echo why; exit 3']}}",
            "why\nthe service db has exited with status 3",
        ),
    ]:
        write(tmp_path / "project", {"compose.yaml": text})
        assert cause in aenv.complaint(*command, timeout=None)

    text = """services:
  main:
    build: {dockerfile_inline: "FROM small\\nENV DROPPED=1"}
    command: sleep 100000
    hostname: inner
    environment: {DROPPED: null, FOUND: "/opt:${PATH}"}
  db:
    image: small
    command: sh -c 'mkdir /once && exec sleep 100000'
"""
    aenv.variables["PATH"] = "/mine"
    write(tmp_path / "project", {"compose.yaml": text})
    aenv.run(*command)
    [sandbox] = aenv.lines("start", "a")
    assert aenv.lines("exec", sandbox, "sh", "-c", "echo $DROPPED $FOUND") == ["/opt:/mine"]
    aenv.run("pause", sandbox)
    # Commands still work in the main service after a boot at which another has failed.
    server.api.post(f"/sandboxes/{sandbox}/connect", json={"memory": False}).raise_for_status()
    assert aenv.lines("exec", sandbox, "hostname") == ["inner"]
    context = write(tmp_path / "context", {"Dockerfile": "FROM a"})
    assert "nothing can be built on it" in aenv.complaint("build", context, "--tag=b")


@pytest.mark.long
@pytest.mark.usefixtures("world")
def test_jobs_that_repeat_and_connections_that_stay_do_not_hold_up_a_compose_build(
    aenv, engine, small_image, tmp_path
):
    aenv.run("pull", small_image, "--as=small")
    text = f"""services:
  quick: {{image: small, restart: always, command: "true"}}
  slow: {{image: small, restart: always, command: sleep 8}}
  db:
    image: small
    command: sh -c 'sleep 100000 | nc {PUBLIC} {SILENT_PORT} & exec nc -ll -p 80 -e cat'
    ports: ["8000:80"]
    healthcheck: {{test: "busybox netstat -tln | grep :80", interval: 5s, start_period: 30m}}
  main:
    image: small
    network_mode: host
    command: sh -c 'sleep 100000 | nc 127.0.0.1 8000'
    depends_on:
      db: {{condition: service_healthy}}
"""
    project = write(tmp_path / "project", {"compose.yaml": text})
    done = aenv.run("build", "--compose", project / "compose.yaml", "--tag=a", timeout=None)
    assert b"warning" not in done.stderr
    [sandbox] = aenv.lines("start", "a")
    connections = aenv.lines("exec", sandbox, "busybox", "netstat", "-tn")
    assert any("127.0.0.1:8000" in it and "ESTABLISHED" in it for it in connections)
