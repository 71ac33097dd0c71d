// The SDK, told only the domain.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { subscribe } from "node:diagnostics_channel";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import type { TLSSocket } from "node:tls";
import { SandboxNotRunningError } from "e2b";
import { create, eventually, serve } from "./support.ts";

const connections = new Set<string>();
subscribe("undici:client:connected", (message) => {
  const { socket } = message as { socket: TLSSocket };
  connections.add(`${socket.alpnProtocol} ${socket.servername}`);
});

const sandbox = await create();
const { commands, files } = sandbox;

test("the API and envd are spoken to in h2", async () => {
  const variables = Object.keys(process.env).filter((name) => name.includes("E2B"));
  assert.deepEqual(variables.sort(), ["E2B_API_KEY", "E2B_DOMAIN"]);
  assert.equal((await commands.run("echo hello")).stdout, "hello\n");
  const hosts = [`api.${process.env.E2B_DOMAIN}`, sandbox.getHost(49983)];
  assert.deepEqual(
    [...connections],
    hosts.map((host) => `h2 ${host.split(":")[0]}`),
  );
});

test("files go up and down", async () => {
  const data = randomBytes(4 << 20);
  await files.write("data", new Blob([data]).stream());
  assert.ok(data.equals(await buffer(await files.read("data", { format: "stream" }))));
  const signed = await fetch(await sandbox.downloadUrl("data"));
  assert.ok(data.equals(Buffer.from(await signed.arrayBuffer())));
});

test("getHost is a URL that works", async () => {
  await files.write("site/index.html", "hello");
  await serve(sandbox, 8000);
  assert.equal(await (await fetch(`https://${sandbox.getHost(8000)}/`)).text(), "hello");
});

test("input and output stream at once, until a kill breaks them", async () => {
  const cat = await commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  const input = commands.streamInput(cat.pid);
  for (const word of ["one ", "two"]) {
    await input.send(word);
    await eventually(() => cat.stdout.endsWith(word));
  }
  await input.close();
  assert.equal(await sandbox.kill(), true);
  await assert.rejects(cat.wait(), SandboxNotRunningError);
});
