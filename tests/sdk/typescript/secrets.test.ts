// A secret's life, and a rule that uses it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Secret } from "e2b";
import { create } from "./support.ts";

test("a secret is created, found, updated and destroyed", async () => {
  const made = await Secret.create("Node-Key", "first", { metadata: { team: "ż" } });
  assert.deepEqual([made.name, made.version], ["node-key", 1]);
  assert.deepEqual(await Secret.getInfo(made.secretId), made);
  assert.equal((await Secret.update("node-key", "second")).version, 2);
  const listed = await Secret.list().nextItems();
  assert.ok(listed.some(({ secretId }) => secretId === made.secretId));
  assert.deepEqual(
    [await Secret.destroy("node-key"), await Secret.exists("node-key")],
    [true, false],
  );
});

test("a sandbox's rules read back with their placeholders", async () => {
  const rules = { "api.aenv.test": [{ transform: { headers: { Key: Secret.fill("key") } } }] };
  const sandbox = await create({ network: { rules } });
  assert.deepEqual((await sandbox.getInfo()).network?.rules, rules);
  await sandbox.kill();
});
