"""`doctor --run` passes on this host, and names the cause when a part of it is broken."""

import json
from contextlib import contextmanager

from system import on_system, other_firecracker

SETTINGS = "--config=/etc/aenv/aenv.toml"


def doctor(*flags, before=(), **options):
    output = on_system(*before, "aenv-server", "doctor", "--json", SETTINGS, *flags, **options)
    report, _ = json.JSONDecoder().raw_decode(output)
    return {check["name"]: check for check in report["checks"]}


@contextmanager
def nft_table(name, content):
    on_system("nft", f"table ip {name} {{ {content}; }}")
    try:
        yield
    finally:
        on_system("nft", "delete", "table", "ip", name)


def test_it_passes_on_firecracker_and_ublk(service, report):
    output = on_system("aenv-server", "doctor", "--run", SETTINGS)
    assert "ok    engine       firecracker" in output and "ok    disk export  ublk" in output
    assert "ok    way out" in output and "ok    isolation" in output
    report(f"doctor --run\n{output}")


def test_it_names_the_chain_that_drops_forwarded_packets(service):
    chain = "chain strict { type filter hook forward priority 0; ip protocol tcp drop; }"
    with nft_table("operator", chain):
        checks = doctor("--run", status=1)
    assert [name for name, it in checks.items() if it["status"] == "fail"] == ["way out"]
    assert "does not forward" in checks["way out"]["detail"]
    assert "ip operator strict" in checks["way out"]["advice"]


def test_it_names_a_ublk_that_is_missing_or_hangs(service):
    hidden = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none /dev; mknod /dev/fuse c 10 229; "$@"',
        "sh",
    ]
    export = doctor("--run", "--disk-export=ublk", status=1, before=hidden)["disk export"]
    assert "/dev/ublk-control" in export["detail"] and "modprobe ublk_drv" in export["advice"]

    # The trial's process stops as it starts, and so never returns, as on the kernels that hang.
    freeze = ["strace", "-f", "--quiet=all", "-o/dev/null", "-P/proc/self/exe"]
    export = doctor(under=[*freeze, "--inject=execve:signal=STOP"])["disk export"]
    assert export["detail"].startswith("fuse, because adding a ublk device did not return")


def test_it_names_a_firecracker_that_is_not_supported(service):
    path = other_firecracker("1.14.1", "/opt/corrupting")
    engine = doctor("--run", f"--firecracker={path}", status=1)["engine"]
    assert "Firecracker 1.14.1 is not supported" in engine["detail"]
    assert "aenv-server setup" in engine["advice"]
