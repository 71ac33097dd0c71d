// A volume's life, its files, and a sandbox that mounts it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Volume } from "e2b";
import { create } from "./support.ts";

test("a volume is filled, mounted, read and destroyed", async () => {
  const volume = await Volume.create("node-data");
  assert.ok((await Volume.list()).some(({ volumeId }) => volumeId === volume.volumeId));
  await volume.makeDir("/a b/ż", { force: true });
  const written = await volume.writeFile("/a b/ż/in", "given", { mode: 0o644 });
  assert.deepEqual([written.name, written.size, written.mode], ["in", 5, 0o644]);
  assert.equal((await volume.updateMetadata("/a b/ż/in", { uid: 7 })).uid, 7);

  const sandbox = await create({ volumeMounts: { "/data": volume } });
  assert.deepEqual((await sandbox.getInfo()).volumeMounts?.[0]?.path, "/data");
  await sandbox.commands.run("tr a-z A-Z </data/a*/*/in >/data/out");
  await sandbox.kill();

  assert.equal(await (await Volume.connect(volume.volumeId)).readFile("/out"), "GIVEN");
  await volume.remove("/a b");
  assert.deepEqual(
    (await volume.list("/")).map(({ path }) => path),
    ["/out"],
  );
  assert.deepEqual(
    [await Volume.destroy(volume.volumeId), await Volume.destroy(volume.volumeId)],
    [true, false],
  );
});
