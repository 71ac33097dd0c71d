// A sandbox's life, step by step, and what the server lacks.

import assert from "node:assert/strict";
import { test } from "node:test";
import {
  AuthenticationError,
  Sandbox,
  type SandboxListOpts,
  SandboxNotFoundError,
  SandboxNotRunningError,
} from "e2b";
import { create, eventually, HOUR } from "./support.ts";

const metadata = { "a b&c": "d=e %25 + ż" };
const sandbox = await create({ metadata, idempotencyKey: "node" });

async function listed(options: SandboxListOpts): Promise<string[]> {
  const pages = Sandbox.list({ limit: 1, ...options });
  const found = [];
  while (pages.hasNext) found.push(...(await pages.nextItems()));
  return found.map(({ sandboxId }) => sandboxId);
}

test("a repeated create gives the same sandbox", async () => {
  assert.equal((await create({ metadata, idempotencyKey: "node" })).sandboxId, sandbox.sandboxId);
});

test("it is described and measured", async () => {
  const before = Date.now() - 1000;
  await sandbox.setTimeout(2 * HOUR);
  const info = await sandbox.getInfo();
  assert.deepEqual([info.state, info.name, info.metadata], ["running", "base", metadata]);
  const setAt = info.endAt.getTime() - 2 * HOUR;
  assert.ok(before <= setAt && setAt <= Date.now());
  const sample = await eventually(async () => (await sandbox.getMetrics()).at(-1));
  assert.ok(0 < sample.memUsed && sample.memUsed < sample.memTotal);
  assert.ok(0 < sample.diskUsed && sample.diskUsed < sample.diskTotal);
});

test("it keeps its memory over a pause", async () => {
  await sandbox.files.write("/dev/shm/trace", "memory");
  assert.deepEqual([await sandbox.pause(), await sandbox.pause()], [true, false]);
  assert.equal(await sandbox.isRunning(), false);
  assert.deepEqual(await listed({ query: { state: ["paused"] } }), [sandbox.sandboxId]);
  const resumed = await Sandbox.connect(sandbox.sandboxId, { timeoutMs: HOUR });
  assert.equal(await resumed.files.read("/dev/shm/trace"), "memory");
});

test("its fork and its snapshot's copy have its memory, and are listed", async () => {
  const [child] = await sandbox.fork({ timeoutMs: HOUR });
  assert.ok(child instanceof Sandbox, `${child}`);
  const snapshot = await sandbox.createSnapshot({ name: "step" });
  assert.deepEqual(await sandbox.listSnapshots().nextItems(), [snapshot]);
  const copy = await create({ template: snapshot.snapshotId, lifecycle: { onTimeout: "kill" } });
  for (const { files } of [child, copy]) assert.equal(await files.read("/dev/shm/trace"), "memory");
  assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true);

  const ids = [sandbox, child, copy].map(({ sandboxId }) => sandboxId);
  assert.deepEqual(await listed({ order: "asc" }), ids);
  assert.deepEqual(await listed({ query: { metadata } }), [ids[1], ids[0]]);
  await child.kill();
  await copy.setTimeout(1000);
  await eventually(async () => (await listed({})).length === 1);
});

test("it keeps only its disk over a filesystem pause", async () => {
  await sandbox.files.write("trace", "disk");
  await sandbox.pause({ mode: "filesystem" });
  await sandbox.connect({ requestTimeoutMs: HOUR });
  assert.equal(await sandbox.files.read("trace"), "disk");
  assert.equal(await sandbox.files.exists("/dev/shm/trace"), false);
});

test("once it is killed, each call says so", async () => {
  const running = await sandbox.commands.run("sleep infinity", { background: true, timeoutMs: 0 });
  assert.deepEqual([await sandbox.kill(), await sandbox.kill()], [true, false]);
  await assert.rejects(running.wait(), SandboxNotRunningError);
  await assert.rejects(sandbox.files.read("trace"), SandboxNotRunningError);
  await assert.rejects(sandbox.getInfo(), SandboxNotFoundError);
  await assert.rejects(sandbox.connect(), SandboxNotFoundError);
  await assert.rejects(create({ apiKey: `e2b_${"0".repeat(40)}` }), AuthenticationError);
});

const unsupported: Record<string, () => Promise<unknown>> = {
  iam: () => create({ iam: { tokens: { cloud: { audience: "sts", tokenType: "JWT-SVID" } } } }),
  mcp: () => create({ mcp: { time: {} } }),
  egressProxy: () => create({ network: { egressProxy: { address: "proxy.aenv.test:1080" } } }),
  "code.interpreter": () => create({ template: "code-interpreter-v1" }),
};

for (const [name, call] of Object.entries(unsupported)) {
  test(`${name} is refused by name`, () =>
    assert.rejects(call, { message: new RegExp(`(?=.*not support).*${name}`, "i") }));
}
