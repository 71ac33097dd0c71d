"""What a name stands for, after pulls and builds that compete for it."""

from harness import host, wait_for


def build(aenv, folder, dockerfile, *flags):
    (folder / "Dockerfile").write_text(dockerfile)
    aenv.run("build", folder, *flags)


def read(aenv, template, path):
    return aenv.lines("exec", *aenv.lines("start", template), "cat", path)


def size_of(aenv, template):
    started = aenv.json("start", template)["sandboxID"]
    (detail,) = [it for it in aenv.json("list") if it["sandboxID"] == started]
    return detail["memoryMB"], detail["diskSizeMB"]


def test_a_pulled_image_keeps_its_size_and_a_forced_build_on_it_stays(
    aenv, registry, layout, tmp_path
):
    # Under a name of its own, because the record of a failed pull outlasts its test.
    busybox = registry.push(layout.busybox, "sized:1")
    aenv.run("pull", busybox, "--memory=256M", "--disk=2G")
    aenv.run("pull", busybox, "--update")
    assert size_of(aenv, busybox) == (256, 2048)

    seen = []
    for flags in [[], ["--no-cache"], []]:
        dockerfile = f"FROM {busybox}\nRUN cat /proc/sys/kernel/random/uuid >/id"
        build(aenv, tmp_path, dockerfile, "--tag=app", *flags)
        seen.append((read(aenv, "app", "/id"), size_of(aenv, "app")))
    assert seen[0] != seen[1] == seen[2] and seen[1][1] == (256, 2048)

    assert len(aenv.json("list", "--template", busybox)) == 1
    assert len(aenv.json("template", "builds", busybox)) == 2
    assert "pulled image" in aenv.complaint("template", "tag", busybox, "other")


def test_the_later_of_two_builds_gets_the_tag(server, aenv, busybox, tmp_path):
    build(aenv, tmp_path, f"FROM {busybox}", "--tag=parent:latest")
    earlier = server.api.post("/v3/templates", json={"name": "app"}).raise_for_status().json()
    build(aenv, tmp_path, "FROM parent:latest\nRUN echo new >/v", "--tag=app")

    path = f"/templates/app/builds/{earlier['buildID']}"
    dockerfile = {"text": "FROM parent:latest\nRUN echo old >/v"}
    server.api.post(f"/v2{path}", json={"dockerfile": dockerfile}).raise_for_status()
    wait_for("its end", lambda: server.api.get(f"{path}/status").json()["status"] == "ready")

    assert read(aenv, "app", "/v") == ["new"]
    assert read(aenv, f"app:{earlier['buildID']}", "/v") == ["old"]


def test_local_images_do_not_take_each_others_names(aenv, busybox, debian, tmp_path):
    def save(image, path):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        source, target = f"docker://{image}", f"oci-archive:{tmp_path / path}"
        host.run("skopeo", "copy", "--quiet", "--src-tls-verify=false", source, target)
        return tmp_path / path

    paths = [save(busybox, "task.1.tar"), save(busybox, "task.2.tar"), save(debian, "b/task.2.tar")]
    rows = aenv.json("pull", "--jobs=1", *paths, status=1)
    assert [it["status"] for it in rows] == ["pulled", "pulled", "failed"]
    assert rows[0]["templateID"] != rows[1]["templateID"] and "--as" in rows[2]["error"]


def test_a_pulled_images_reference_means_that_image(server, aenv, registry, layout):
    registry.push(layout.busybox, "library/python:3.11-slim")
    mirror = f'[images]\nmirrors."docker.io" = ["{registry.address}"]'
    with server.configured(mirror):
        aenv.run("pull", "python:3.11-slim")
        [sandbox] = aenv.lines("start", "base")
        assert "means the pulled image" in aenv.complaint("snapshot", sandbox, "python:3.11-slim")
        for version in "12":
            aenv.run("exec", sandbox, "sh", "-c", f"echo {version} >/tmp/version")
            aenv.run("snapshot", sandbox, "python:mine")
            assert read(aenv, "python:mine", "/tmp/version") == [version]
        assert "delete that first" in aenv.json("pull", "python:mine", status=1)[0]["error"]
