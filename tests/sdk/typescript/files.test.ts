// Files, watches, signed URLs and git.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { FileNotFoundError, type FilesystemEvent, FileType, InvalidArgumentError } from "e2b";
import { create, eventually } from "./support.ts";

const sandbox = await create();
const { files, git } = sandbox;
const paths = async (path: string, depth = 1) =>
  (await files.list(path, { depth })).map((entry) => entry.path.replace("/home/user/", ""));

for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
  test(`blobs and streams arrive unchanged with ${JSON.stringify(options)}`, async () => {
    const data = randomBytes(1 << 20);
    await files.write("blob", new Blob([data]), options);
    await files.write("stream", new Blob([data]).stream(), options);
    assert.ok(data.equals(await files.read("stream", { format: "bytes", ...options })));
    assert.ok(data.equals(await buffer(await files.read("blob", { format: "stream" }))));
  });
}

test("awkward names arrive unchanged, alone and together", async () => {
  const names = ["100%25 + more", "a&b=c?d#e", 'it\'s "quoted"', "new\nline", "żółć 🦀"];
  for (const name of names) await files.write(`alone/${name}`, name);
  await files.write(names.map((name) => ({ path: `together/${name}`, data: name })));
  for (const folder of ["alone", "together"]) {
    const listed = await paths(folder);
    assert.deepEqual(
      listed,
      names.map((name) => `${folder}/${name}`),
    );
    assert.deepEqual(await Promise.all(listed.map((path) => files.read(path))), names);
  }
});

test("an entry tells its owner, mode, metadata and link", async () => {
  await files.write("/tmp/file", "12345", { user: "root", metadata: { origin: "a test" } });
  await sandbox.commands.run("ln -s /tmp/file link");
  const { type, size, owner, mode, metadata } = await files.getInfo("/tmp/file");
  assert.deepEqual([type, size, owner, mode], [FileType.FILE, 5, "root", 0o644]);
  assert.deepEqual(metadata, { origin: "a test" });
  assert.equal((await files.getInfo("link")).symlinkTarget, "/tmp/file");
});

test("folders are made, listed, moved and removed", async () => {
  assert.deepEqual([await files.makeDir("top/a/b"), await files.makeDir("top/a")], [true, false]);
  await files.rename("top/a", "top/c");
  assert.deepEqual(await paths("top", 2), ["top/c", "top/c/b"]);
  await assert.rejects(files.read("top"), InvalidArgumentError);
  await files.remove("top");
  assert.equal(await files.exists("top"), false);
  await assert.rejects(files.read("top"), FileNotFoundError);
  await assert.rejects(files.list("top"), FileNotFoundError);
});

test("a watch pushes events from below its folder", async () => {
  const events: FilesystemEvent[] = [];
  await files.makeDir("watched/deep");
  const options = { recursive: true, includeEntry: true, timeoutMs: 0 };
  const watch = await files.watchDir("watched", (event) => void events.push(event), options);
  await sandbox.commands.run("mkdir watched/deep/new");
  assert.equal((await eventually(() => events[0])).entry?.type, FileType.DIR);
  await files.remove("watched/deep/new");
  await eventually(() => events[1]);
  await watch.stop();
  const seen = events.map(({ type, name }) => `${type} ${name}`);
  assert.deepEqual(seen, ["create deep/new", "remove deep/new"]);
});

test("signed URLs upload and download until they expire", async () => {
  const body = new FormData();
  body.append("file", new Blob(["signed"]));
  const upload = await fetch(await sandbox.uploadUrl("a b+ż"), { method: "POST", body });
  assert.equal(upload.status, 200, await upload.text());
  const download = async (useSignatureExpiration: number) =>
    fetch(await sandbox.downloadUrl("a b+ż", { useSignatureExpiration }));
  assert.equal(await (await download(3600)).text(), "signed");
  assert.equal((await download(-3600)).status, 401);
});

test("a commit is made and cloned with git", async () => {
  await git.init("/home/user/work", { initialBranch: "trunk" });
  await files.write("work/README", "first");
  await git.add("/home/user/work");
  await git.commit("/home/user/work", "Start", { authorName: "Ada", authorEmail: "a@aenv.test" });
  await git.clone("/home/user/work", { path: "/home/user/copy" });
  assert.equal(await files.read("copy/README"), "first");
  assert.equal((await git.status("/home/user/copy")).currentBranch, "trunk");
});
