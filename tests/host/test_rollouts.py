"""The main job, on jailed Firecracker with ublk, and what sixteen busy guests leave of one CPU."""

from pathlib import Path

from system import on_system, systemctl, vmms

from harness import PATIENCE, host, wait_for
from harness.cgroups import MOUNT, path_of
from harness.guest import create, each, fork, sh, start
from harness.layouts import file

COUNT = 16
# Keeps its number in memory alone, and multiplies by it what it is asked.
SERVICE = "n=$((6 * 7)); mkfifo ask answer; while read -r x <ask; do echo $((n * x)) >answer; done"
ROLLOUT = """
echo $X >ask; read -r product <answer
echo "$product" >result; git add result; git commit -qm "rollout $X"
echo "$(git log --format=%s | paste -sd,) $(git show HEAD:result)"
"""


def git_with_its_libraries():
    """The lab's own git, which is built for the Debian that the image has."""
    found = host.run("ldd", "/usr/bin/git").split()
    libraries = [it for it in found if it.startswith("/") and "libc." not in it and "ld-" not in it]
    paths = [Path(it) for it in ["/usr/bin/git", *libraries]]
    return [
        file(f"usr/{'bin' if it.name == 'git' else 'lib'}/{it.name}", it.read_bytes(), mode=0o755)
        for it in paths
    ]


def test_sixteen_forks_of_a_prepared_image_give_sixteen_right_results(
    service, registry, layout, report
):
    image = layout.image(
        layout.debian, git_with_its_libraries(), config=["--config.workingdir=/task"]
    )
    reference = registry.push(image, "task:1").replace(registry.address, registry.direct)
    key = service.sdk_options["api_key"]
    on_system("env", f"AENV_URL={service.url}", f"AENV_API_KEY={key}", "aenv", "pull", reference)

    parent = create(reference)
    sh(parent, "git config --global user.name aenv; git config --global user.email aenv@localhost")
    sh(parent, "git init -q; git commit -q --allow-empty -m prepared")
    start(parent, SERVICE).disconnect()
    sh(parent, "until test -p answer; do sleep 0.1; done")
    children = fork(parent, COUNT)
    results = each(lambda x: sh(children[x], ROLLOUT, envs={"X": str(x)}), range(COUNT))
    assert results == [f"rollout {x},prepared {42 * x}" for x in range(COUNT)]

    for vmm in vmms():
        assert (
            host.status_of(vmm)["Uid"][0] != "0"
            and Path(f"/proc/{vmm}/root/disk").is_block_device()
        )
    lines = [
        f"{child.sandbox_id}: {result}" for child, result in zip(children, results, strict=True)
    ]
    report("\n".join([f"{len(vmms())} jailed Firecrackers on ublk", *lines]))


def test_creates_go_on_after_a_restart_of_the_unit_that_holds_the_vms(service):
    wait_for("other VMs to go", lambda: not vmms())
    systemctl("restart", "aenv-vms")
    assert sh(create(), "echo runs") == "runs"


def test_the_api_answers_beside_sixteen_busy_guests_which_share_one_cgroup(service, report):
    parent = create()
    children = fork(parent, COUNT)
    parent.kill()
    for child in children:
        child.commands.run(
            "while :; do :; done", background=True, timeout=0, request_timeout=PATIENCE
        )

    answers = [service.api.get("/v2/sandboxes") for _ in range(5)]
    assert [len(it.json()) for it in answers] == [COUNT] * 5
    assert {path_of(vmm, "cpu").parent for vmm in vmms()} == {Path("/aenv.slice/aenv-vms.service")}
    server = systemctl("show", "--value", "--property=MainPID", "aenv")
    assert path_of(server, "cpu") == Path("/system.slice/aenv.service")
    assert systemctl("show", "--value", "--property=Delegate", "aenv-vms") == "yes"
    weights = {it: (MOUNT / it / "cpu.weight").read_text() for it in ["aenv.slice", "system.slice"]}
    assert set(weights.values()) == {"100\n"}

    slowest = max(it.elapsed.total_seconds() for it in answers)
    tree = on_system("systemd-cgls", "--no-pager", "/aenv.slice").splitlines()[:12]
    report("\n".join([f"slowest list beside {COUNT} busy guests: {slowest:.2f} s", *tree]))
