"""An image's entry point, and its systemd."""

import pytest
from e2b import Template

from harness import wait_for
from harness.contexts import write
from harness.guest import connect, create, each, fork, sh
from harness.world import PUBLIC, SILENT_PORT

SERVICE = """FROM {image}
COPY --chmod=755 <<'EOF' /enter
#!/bin/sh
echo "$PWD $(id -u) $*" >>/tmp/starts
exec "$@"
EOF
USER daemon
ENTRYPOINT ["/enter"]
CMD ["sh", "-c", "sleep 2; mkdir /tmp/up$$; exec sleep 100000"]
HEALTHCHECK --timeout=60s CMD test $(ls -d /tmp/up* | wc -l) = $(wc -l </tmp/starts)
"""
STARTS = "cut -d ' ' -f 1-3 /tmp/starts; ls -d /tmp/up* | wc -l"
ONCE = ["/ 1 sh", "1"]

UNIT = """[Service]
ExecStart=/bin/busybox httpd -f -p 8000 -h /etc
Restart=always
[Install]
WantedBy=multi-user.target
"""
PID = "systemctl show --value --property MainPID web"
SERVES = "until busybox wget -qO /dev/null http://localhost:8000/passwd; do sleep 1; done"


def test_the_entry_point_runs_if_asked_for_and_is_healthy_from_the_start(aenv, debian, tmp_path):
    context = write(tmp_path / "context", {"Dockerfile": SERVICE.replace("{image}", debian)})
    assert b"not run without --entrypoint" in aenv.run("build", context, "--tag=plain").stderr
    assert sh(create("plain"), "ls /tmp") == ""

    aenv.run("build", context, "--tag=started", "--entrypoint")
    [child] = fork(create("started"), 1)
    assert sh(child, STARTS).splitlines() == ONCE
    # Another size needs a boot, which starts it again.
    [booted] = aenv.lines("start", "started", "--memory=384M")
    assert aenv.lines("exec", booted, "sh", "-c", STARTS) == ["/ 1 sh", "/ 1 sh", "2"]

    Template.build(
        Template().from_template("plain").set_envs({"AENV_ENTRYPOINT": "true"}), "by-sdk"
    )
    assert sh(create("by-sdk"), STARTS).splitlines() == ONCE


def test_a_build_on_an_image_that_was_pulled_and_started_has_the_images_own_files(
    aenv, layout, registry, tmp_path
):
    config = [f"--config.cmd={word}" for word in ["sh", "-c", "echo started >>/log"]]
    image = registry.push(layout.image(layout.busybox, config=config), "logs:1")
    for flags, status in [([], "pulled"), (["--entrypoint"], "pulled"), ([], "present")]:
        assert [it["status"] for it in aenv.json("pull", image, *flags)] == [status]
    assert aenv.lines("exec", *aenv.lines("start", image), "cat", "/log") == ["started"]
    context = write(tmp_path / "context", {"Dockerfile": f"FROM {image}\nRUN ! ls /log"})
    aenv.run("build", context, "--tag=heir")
    aenv.run("exec", *aenv.lines("start", "heir"), "ls", "/log", status=1)
    aenv.run("pull", image, "--entrypoint=false")
    aenv.run("exec", *aenv.lines("start", image), "ls", "/log", status=1)


@pytest.mark.long
def test_an_entry_point_without_a_health_check_is_saved_only_when_its_work_is_done(
    aenv, debian, tmp_path
):
    works = "timeout 40 sh -c 'while :; do :; done'; echo done; exec sleep 100000"
    context = write(tmp_path / "context", {"Dockerfile": f"FROM {debian}\nCMD {works}"})
    for flags in [[], ["--start-cmd=true"]]:
        assert b"\ndone\n" in aenv.run("build", context, "--tag=a", "--entrypoint", *flags).stderr


@pytest.mark.long
def test_an_entry_point_is_not_saved_while_it_waits_for_the_outside(aenv, debian, world, tmp_path):
    waits = f"timeout 40 cat </dev/tcp/{PUBLIC}/{SILENT_PORT}; echo done; exec sleep 100000"
    text = f'FROM {debian}\nCMD ["bash", "-c", "{waits}"]'
    context = write(tmp_path / "context", {"Dockerfile": text})
    assert b"\ndone\n" in aenv.run("build", context, "--tag=a", "--entrypoint").stderr


def test_a_start_that_cannot_work_fails_the_build_with_the_cause(aenv, busybox, tmp_path):
    for body, flag, cause in [
        ("CMD echo why; exit 3", "--entrypoint", "the entry point failed: exit status 3\nwhy"),
        ('CMD ["absent"]', "--entrypoint", 'the entry point failed: cannot run "absent"'),
        ('COPY --chmod=755 crlf /\nCMD ["/crlf"]', "--entrypoint", "its interpreter is missing"),
        ('ENTRYPOINT [""]', "--entrypoint", "no ENTRYPOINT and no CMD"),
        ("", "--init=systemd", "the image has no /usr/lib/systemd/systemd"),
        ("ENV AENV_INIT=runit", "--cpus=1", 'AENV_INIT must be systemd or none, not "runit"'),
    ]:
        files = {"Dockerfile": f"FROM {busybox}\n{body}", "crlf": "#!/bin/sh\r\ntrue\r\n"}
        context = write(tmp_path / "context", files)
        assert cause in aenv.complaint("build", context, "--tag=a", flag)


@pytest.mark.long
@pytest.mark.lab
def test_systemd_starts_units_restarts_one_and_survives_a_pause(aenv, services_image, tmp_path):
    aenv.run("pull", services_image, "--as=services")
    text = "FROM services\nCOPY web.service /etc/systemd/system/\n"
    text += (
        "COPY web.service /tmp\nRUN systemctl enable web && systemctl mask postgresql postgresql@"
    )
    context = write(tmp_path / "context", {"Dockerfile": text, "web.service": UNIT})
    aenv.run("build", context, "--tag=machine", "--init=systemd")

    sandbox = create("machine")
    assert sh(sandbox, "cat /proc/1/comm; systemctl is-system-running").split() == [
        "systemd",
        "running",
    ]
    assert sh(sandbox, "grep -lx 'envd\\|init' /proc/*/comm; true") == ""
    assert sandbox.files.exists("/tmp/web.service")
    sh(sandbox, SERVES)
    first = sh(sandbox, PID)
    sh(sandbox, f"kill -9 {first}")
    second = wait_for(
        "its restart", lambda: sh(sandbox, PID) not in ("0", first) and sh(sandbox, PID)
    )

    sandbox.pause()
    sandbox = connect(sandbox)
    assert each(lambda it: sh(it, f"{SERVES}; {PID}"), [sandbox, *fork(sandbox, 1)]) == [second] * 2
    sandbox.files.write("/tmp/file", "text")
    assert sh(sandbox, "systemctl stop web; systemctl is-active web; cat /tmp/file").split() == [
        "inactive",
        "text",
    ]
