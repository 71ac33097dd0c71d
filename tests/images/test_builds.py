"""Template builds, through the official SDKs."""

import re
import signal
import sys

import pytest
from e2b import BuildException, SandboxException, Template, wait_for_file

from harness import wait_for
from harness.clients import run, run_node
from harness.guest import create, each, sh
from harness.server import assert_refused

HELD = "echo held; sleep infinity"


def build(template, name, **options):
    """Gives the build, and its log."""
    log = []
    info = Template.build(
        template, name, on_build_logs=lambda it: log.append(it.message), **options
    )
    return info, log


def status(info):
    found = Template.get_build_status(info)
    return found.status.value, [it.message for it in found.log_entries]


def vms_started(server):
    counted = re.search(
        r'aenv_step_seconds_count{step="vmm"} (\d+)', server.api.get("/metrics").text
    )
    return int(counted[1]) if counted else 0


def test_a_template_is_built_from_an_image_a_template_and_a_dockerfile(server, debian, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    for name in ["src/a.txt", "src/deep/b.txt", "src/c.log", "tool"]:
        (tmp_path / name).write_text(name)
    (tmp_path / "src/link").symlink_to("a.txt")
    odd = "a \"b\" 'c' `d` $(e) \\n"
    first = (
        Template(file_context_path=tmp_path)
        .from_image(debian)
        .set_envs({"PATH": "/opt/bin:$PATH", "ODD": odd, "AT": "${HOME}/at"})
        .run_cmd("id -un >/who; sleep infinity &")
        .set_user("builder")
        .set_workdir("/srv/app")
        .copy("src", "tree")
        .copy("src/**/*.txt", "texts/")
        .copy("tool", "/opt/bin/renamed", user="root", mode=0o750)
        .run_cmd("id -un >>/who", user="root")
        .set_workdir("tree")
    )
    build(first, "first", memory_mb=384)
    sandbox = create("first")
    assert sandbox.get_info().memory_mb == 384
    assert sh(sandbox, 'id -un; pwd; cat /who; echo "$ODD"; echo $AT ${PATH%%:*}').splitlines() == [
        *["builder", "/srv/app/tree", "root", "root", odd, "/root/at /opt/bin"]
    ]
    assert sh(sandbox, "find /srv/app /opt/bin/* -printf '%p %u %y\n' | sort").splitlines() == [
        "/opt/bin/renamed root f",
        *[f"/srv/app{it} builder {kind}" for it, kind in [
            ("", "d"), ("/texts", "d"), ("/texts/a.txt", "f"), ("/texts/deep", "d"),
            ("/texts/deep/b.txt", "f"), ("/tree", "d"), ("/tree/a.txt", "f"), ("/tree/c.log", "f"),
            ("/tree/deep", "d"), ("/tree/deep/b.txt", "f"), ("/tree/link", "l"),
        ]],
    ]  # fmt: skip
    assert sh(
        sandbox, "stat -c %a /opt/bin/renamed; echo ~; busybox pidof sleep; true", user="user"
    ) == ("750\n/home/user")

    serve = "echo $RANDOM >/tmp/started; exec sleep infinity"
    second = Template().from_template("first").set_start_cmd(serve, wait_for_file("/tmp/started"))
    build(second, "second")
    build(Template().from_template("second").run_cmd("rm /tmp/started"), "third")
    for name in ["second", "third"]:
        assert sh(
            create(name), "ls /tmp/started; busybox pidof sleep | wc -w; id -un; echo $AT"
        ) == ("/tmp/started\n1\nbuilder\n/root/at")

    dockerfile = f'FROM {debian}\nCOPY src/a.txt /\nRUN cp /a.txt /b.txt\nCMD ["/bin/bash"]'
    build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "fourth")
    assert sh(create("fourth"), "cat /b.txt; echo; id -un; pwd") == "src/a.txt\nuser\n/home/user"


def test_a_rebuild_runs_only_what_changed_and_an_unchanged_one_starts_no_vm(server):
    def recipe(last):
        stamp = "cat /proc/sys/kernel/random/uuid | tee -a stamps"
        return (
            Template()
            .from_base_image()
            .run_cmd(stamp)
            .set_envs({"A": "b"})
            .run_cmd(f"{stamp} #{last}")
        )

    def stamps(name):
        return sh(create(name), "cat stamps").split()

    old, _ = build(recipe(1), "cached")
    first = stamps("cached")
    # So that only the repository has the steps.
    server.collect()
    _, log = build(recipe(2), "cached")
    second = stamps("cached")
    assert first[0] == second[0] and first[1] != second[1]
    assert [it for it in log if it in second] == second[1:]
    assert stamps(f"cached:{old.build_id}") == first

    server.end()
    server.start()
    before = vms_started(server)
    build(recipe(2), "cached"), build(recipe(2), "another:v1")
    assert vms_started(server) == before
    assert stamps("another:v1") == second

    build(recipe(2), "cached", skip_cache=True)
    assert not set(stamps("cached")) & set(second)


def test_a_failing_step_is_reported_and_leaves_nothing(server):
    idle = server.holdings()
    failing = Template().from_base_image().run_cmd("touch a").run_cmd("echo why >&2; exit 7")
    with pytest.raises(BuildException, match=r"(?s)step 2 .*exit status 7\nwhy"):
        build(failing, "broken")
    assert not Template.exists("broken")
    assert_refused(server.api.get("/templates/broken/tags"), 404, "does not exist")
    assert server.holdings()["repository"] == idle["repository"]
    [failed] = Template.list_builds("broken").next_items()
    found = server.api.get(f"/templates/broken/builds/{failed.build_id}/status").json()
    assert (found["status"], found["reason"]["step"]) == ("error", "2")

    starting = (
        Template()
        .from_base_image()
        .run_cmd("touch a")
        .set_start_cmd("echo no; exit 3", "sleep 600")
    )
    with pytest.raises(BuildException, match=r"(?s)start command failed: exit status 3\nno"):
        build(starting, "broken")
    for base, cause in [
        (Template().from_template("absent"), "does not exist"),
        (Template().from_image("A B"), "not an image"),
    ]:
        with pytest.raises(BuildException, match=cause):
            build(base, "broken")
    wait_for("all to be gone", lambda: server.collect() and server.holdings() == idle)


def test_builds_queue_share_a_run_and_end_with_their_template_or_the_server(server):
    def start(name, command):
        return Template.build_in_background(Template().from_base_image().run_cmd(command), name)

    with server.configured("[builds]\nconcurrency = 1"):
        first = start("first:v1", HELD)
        wait_for("the step to run", lambda: "held" in status(first)[1])
        assert [(it.tag, it.build_id) for it in Template.get_tags("first")] == [
            ("v1", first.build_id)
        ]
        assert (Template.exists("first"), Template.exists("first:v1")) == (True, False)
        with pytest.raises(SandboxException, match="does not exist"):
            create(f"first:{first.build_id}")

        twin, queued = start("twin", HELD), start("queued", f"{HELD} 1")
        wait_for("the twin to join", lambda: "held" in status(twin)[1])
        wait_for(
            "the other to queue", lambda: "Waiting for other builds" in "".join(status(queued)[1])
        )
        assert Template.delete("first")
        assert [status(it)[0] for it in [first, twin, queued]] == ["error", "building", "waiting"]
        assert len(server.vmms()) == 1

        assert Template.delete("twin")
        wait_for("the next to run", lambda: "held" in status(queued)[1])
        server.end(signal.SIGKILL)
        server.start()
        assert "the server ended" in Template.get_build_status(queued).reason.message
        assert server.vmms() == {}

    same = Template().from_base_image().run_cmd("cat /proc/sys/kernel/random/uuid >id")
    each(lambda name: build(same, name), ["a", "b", "c"])
    assert len({sh(create(name), "cat id") for name in "abc"}) == 1


def test_templates_are_listed_tagged_and_deleted(server):
    plain = Template().from_base_image()
    old, _ = build(plain.set_envs({"V": "1"}), "app", tags=["v1", "stable"])
    new, _ = build(Template().from_base_image().set_envs({"V": "2"}), "app")
    assert (old.tags, new.tags) == (["stable", "v1"], ["default"])
    assert Template.assign_tags("app", "stable").build_id == new.build_id
    assert [sh(create(f"app:{tag}"), "echo $V") for tag in ["v1", "stable"]] == ["1", "2"]

    assert [it.template_id for it in Template.list().next_items()] == ["app", "base"]
    info = Template.get_info("app")
    assert (info.build_count, info.spawn_count, info.default_build.build_id) == (2, 2, new.build_id)
    builds = Template.list_builds("app").next_items()
    assert [it.tags for it in builds] == [["default", "stable"], ["v1"]]
    assert [it.build_id for it in Template.list_builds("app", tags=["v1"]).next_items()] == [
        old.build_id
    ]

    Template.remove_tags("app", ["v1", "absent"])
    assert [it.tag for it in Template.get_tags("app")] == ["default", "stable"]
    for name, cause in [
        ("base", "built in"),
        ("A B", "not a valid name"),
        (f"a:{old.build_id}", "build's id"),
    ]:
        assert_refused(server.api.post("/v3/templates", json={"name": name}), 400, cause)
    assert (Template.delete("app"), Template.delete("app"), Template.exists("app")) == (
        True,
        False,
        False,
    )


def test_an_upload_needs_its_signature(server):
    link = server.api.get(f"/templates/any/files/{'a' * 64}").json()
    for url in [
        link["url"].replace("a" * 64, "b" * 64),
        link["url"].replace("expires=", "expires=9"),
    ]:
        assert_refused(server.api.put(url, content=b""), 401, "signature")
    assert not link["present"]


def test_the_typescript_sdk_builds(node, typescript, server, bare_environment, debian):
    variables = bare_environment | server.sdk_variables | {"IMAGE": debian}
    run_node(node, typescript / "builds.ts", variables)


def test_files_are_uploaded_over_tls(tls, bare_environment, tmp_path):
    (tmp_path / "note").write_text("secure")
    script = """if True:
        import os
        from e2b import Sandbox, Template
        context = Template(file_context_path=os.environ["HOME"])
        Template.build(context.from_base_image().copy("note", "."), "over-tls")
        print(Sandbox.create("over-tls").files.read("note"))
    """
    assert run([sys.executable, "-c", script], bare_environment | tls.variables) == "secure\n"
