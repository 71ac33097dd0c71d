"""An SDK's commands in an image that was made for Docker."""

import pytest
from e2b import CommandExitException, Template

from harness.contexts import write
from harness.guest import create, sh

BASHRC = """[ -z "$PS1" ] && return
echo Welcome
cd /tmp
export MODE=rc PATH=/opt/env/bin:$PATH
unset GONE
sleep 100000 &
exec sh
"""


def test_a_bashrc_sets_variables_and_does_nothing_else(aenv, debian, tmp_path):
    text = f"FROM {debian}\nENV GONE=1\nCOPY rc /root/.bashrc\nRUN echo [$MODE] >/in-run"
    aenv.run("build", write(tmp_path / "context", {"Dockerfile": text, "rc": BASHRC}), "--tag=rc")
    sandbox = create("rc")
    assert sh(sandbox, "echo $MODE ${PATH%%:*} [$GONE] $PWD; cat /in-run").split() == [
        *["rc", "/opt/env/bin", "[]", "/root", "[]"]
    ]
    assert sh(sandbox, "echo $MODE $PWD", envs={"MODE": "call"}, cwd="/etc") == "call /etc"
    assert sh(sandbox, "grep -l '^sleep' /proc/*/comm; true") == ""
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "exit 7")
    assert failure.value.exit_code == 7
    assert sh(create("rc", envs={"MODE": "sandbox"}), "echo $MODE") == "sandbox"

    steps = Template().from_template("rc").run_cmd("sed -i s/=rc/=new/ ~/.bashrc")
    Template.build(steps.run_cmd("echo $MODE >/in-step"), "heir")
    assert sh(create("heir"), "echo $MODE $(cat /in-step)") == "new new"


def test_a_bashrc_that_the_profile_reads_disturbs_no_command(aenv, debian, tmp_path):
    files = {
        "Dockerfile": f"FROM {debian}\nCOPY .bashrc .profile /root/\nCOPY tool.sh /etc/profile.d",
        "tool.sh": "activate() { export PATH=/opt/env/bin:$PATH; }",
        ".profile": "export FROM_PROFILE=1; . ~/.bashrc",
        ".bashrc": "trap : EXIT; activate; echo Welcome; cd /tmp; export MODE=rc; exec sh",
    }
    aenv.run("build", write(tmp_path / "context", files), "--tag=rc")
    sandbox = create("rc")
    script = "echo $MODE $FROM_PROFILE $PWD ${PATH%%:*}"
    assert sh(sandbox, script, envs={"MODE": "call"}, cwd="/etc") == "call 1 /etc /opt/env/bin"
    sandbox.files.write("/etc/profile.d/later.sh", "PATH=$PATH:/opt/later")
    assert sh(sandbox, "echo ${PATH##*:}") == "/opt/later"
    command = ["sh", "-c", "echo $MODE $1; exit 7", "-", "a"]
    assert aenv.lines("exec", sandbox.sandbox_id, "--", *command, status=7) == ["rc a"]


def test_without_a_workdir_files_and_commands_agree_and_steps_start_in_the_root(server, debian):
    steps = Template().from_image(debian).run_cmd("pwd >/step")
    Template.build(steps.set_start_cmd("pwd >/start", "test -s /start"), "plain")
    sandbox = create("plain")
    sandbox.files.write("f", "text")
    assert sh(sandbox, "cat f; echo; cat /step /start").split() == ["text", "/", "/"]
    for user, identity in [("12345", "12345:0"), ("daemon:staff", "1:50")]:
        assert sh(sandbox, "echo $(id -u):$(id -g)", user=user) == identity


def test_a_working_directory_in_one_users_home_does_not_trouble_another_user(server):
    Template.build(Template().from_template("base").set_workdir("app"), "relative")
    assert sh(create("relative"), "pwd") == "/home/user/app"


def test_any_docker_reference_can_be_built_started_and_built_on(aenv, busybox, tmp_path):
    names = ["myorg/task.v2:latest", "a.test:5000/b__c:V1.x", "task.v3", "plain:latest", "up:V1"]
    for number, name in enumerate(names):
        parent = names[number - 1] if number else busybox
        context = write(
            tmp_path / "context", {"Dockerfile": f"FROM {parent}\nRUN echo {number} >>/n"}
        )
        aenv.run("build", context, "--tag", name, *["--no-cache"] * (number == 1))
    for name, expected in [("docker.io/myorg/task.v2", "0"), ("plain", "0123"), ("up:V1", "01234")]:
        assert "".join(aenv.lines("exec", *aenv.lines("start", name), "cat", "/n")) == expected
    write(context, {"Dockerfile": f"FROM {names[0]}"})
    assert "a build on it cannot change" in aenv.complaint("build", context, "--tag=b", "--disk=2G")
    assert "a build each" in aenv.complaint("build", context, "--tag=b:v1", "--tag=b:V2")
    aenv.run("template", "delete", names[0])
    assert "not a valid name" in aenv.complaint("build", context, "--tag=Capital")


def test_a_name_and_its_latest_tag_start_the_same_files(aenv, busybox, tmp_path):
    for number, name in enumerate(["app", "app:latest", "app", "docker.io/library/app"]):
        text = f"FROM {busybox}\nRUN echo {number} >/n"
        context = write(tmp_path / "context", {"Dockerfile": text})
        assert len(aenv.lines("build", context, "--tag", name)) == 1
        for form in ["app", "app:latest"]:
            assert aenv.lines("exec", *aenv.lines("start", form), "cat", "/n") == [str(number)]
    assert aenv.lines("build", context, "--tag=app:v1") == ["app:v1"]


def test_a_secret_arrives_whole_up_to_its_limit_and_is_refused_beyond_it(aenv, busybox, tmp_path):
    text = f"FROM {busybox}\nRUN --mount=type=secret,id=s wc -c /run/secrets/s"
    command = ["build", write(tmp_path / "context", {"Dockerfile": text}), "--tag=a"]
    command += ["--platform=linux/amd64", f"--secret=id=s,src={tmp_path}/secret"]
    for kib, status, said in [(500, 0, "512000 /run"), (501, 1, "500 KiB"), (2048, 1, "700 KiB")]:
        (tmp_path / "secret").write_bytes(bytes(kib << 10))
        assert said in aenv.run(*command, status=status).stderr.decode()


def test_secrets_and_caches_leave_nothing_in_the_repository(server, aenv, busybox, tmp_path):
    value = "".join(reversed("0f3a9c-terces-dliub"))
    mounts = "--mount=type=secret,id=s --mount=type=cache,target=/c"
    text = (
        f"FROM {busybox}\nARG N\nRUN {mounts} cat /run/secrets/s >>/c/all && wc -c </c/all >/size"
    )
    context = write(tmp_path / "context", {"Dockerfile": text})
    aenv.variables["S"] = value
    for builds, flags in [(1, []), (2, ["--build-arg=N=2"]), (1, ["--no-cache"])]:
        aenv.run("build", context, "--tag=a", "--secret=id=s,env=S", *flags)
        [name] = aenv.lines("start", "a")
        assert aenv.lines("exec", name, "sh", "-c", "cat /size; ls -d /c /run/secrets; true") == [
            str(builds * len(value))
        ]
    stored = [it for it in (server.home / "repository").rglob("*") if it.is_file()]
    assert stored and not [it for it in stored if value.encode() in it.read_bytes()]
    assert value not in server.log.read_text()


def test_the_default_kernel_has_what_containers_need_and_loads_it_only_then(server):
    sandbox = create()
    assert (
        sh(sandbox, "grep -cE '^(overlay|bridge|veth|tun|loop|nf_tables) ' /proc/modules; true")
        == "0"
    )
    script = """set -e; cd /tmp; mkdir low up work all mounted
    mount -t overlay overlay -o lowerdir=low,upperdir=up,workdir=work all
    ip link add br0 type bridge; ip link add v0 type veth peer v1; ip tuntap add t0 mode tun
    truncate -s 8M disk; mkfs.ext4 -q disk; mount -o loop disk mounted
    : </dev/fuse; ip -6 address show lo | grep -o ::1/128"""
    assert sh(sandbox, script, user="root") == "::1/128"


def test_base_has_an_agents_tools(server):
    script = """set -e; type pip patch make jq less unzip wget ps >/dev/null
    printf '%s\\n' '#include <Python.h>' 'int main(void) { return 0; }' >a.c
    make -s a CFLAGS="$(python3-config --includes)"; ./a; python3 -m venv v; v/bin/pip --version"""
    assert "/home/user/v/" in sh(create(), script)
