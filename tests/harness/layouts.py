"""Images in an OCI layout, put together by umoci."""

import io
import itertools
import tarfile

from harness import host


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(content), 1_600_000_000
    info.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def file(name, content="", **fields):
    return member(name, content=content.encode() if isinstance(content, str) else content, **fields)


def folder(name, **fields):
    return member(name, tarfile.DIRTYPE, **fields)


def link(name, target, **fields):
    return member(name, tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def xattrs(values):
    text = {
        f"SCHILY.xattr.{name}": it.decode(errors="surrogateescape") for name, it in values.items()
    }
    return {"pax_headers": text}


def archive(members, form=tarfile.PAX_FORMAT):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=form) as tar:
        for info, content in members:
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


class Layout:
    """An image is `<path>:<tag>`. `debian` has bash and GNU's tools, and `busybox` nothing else."""

    def __init__(self, path, debian_root):
        self.path, self.numbers = path, itertools.count()
        host.run("umoci", "init", "--layout", path)
        self.empty = f"{path}:empty"
        host.run("umoci", "new", "--image", self.empty)
        self.debian = self.image(self.empty, debian_root.read_bytes())
        with tarfile.open(debian_root) as root:
            program = root.extractfile("./usr/bin/busybox").read()
        tools = ["sh", "cat", "echo", "id", "ls", "sleep", "stat", "mkdir", "rm", "find", "sort"]
        tools += ["chmod", "ln", "head", "pwd", "env", "wc"]
        links = [link(f"bin/{tool}", "busybox") for tool in tools]
        self.busybox = self.image(self.empty, [file("bin/busybox", program, mode=0o755), *links])

    def image(self, base, *layers, config=()):
        """Each layer is a list of members, or an archive. `config` has umoci's options."""
        image = f"{self.path}:{next(self.numbers)}"
        host.run("umoci", "tag", "--image", base, image.rpartition(":")[2])
        for layer in layers:
            path = self.path.with_name("layer.tar")
            path.write_bytes(layer if isinstance(layer, bytes) else archive(layer))
            host.run("umoci", "raw", "add-layer", "--image", image, path)
        if config:
            host.run("umoci", "config", "--image", image, *config)
        return image
