// Commands and terminals.

import assert from "node:assert/strict";
import { test } from "node:test";
import { AuthenticationError, InvalidArgumentError, NotFoundError, TimeoutError } from "e2b";
import { create, eventually } from "./support.ts";

const { commands, pty } = await create({ envs: { WORD: "created" } });
const pids = async () => (await commands.list()).map(({ pid }) => pid);

test("output comes by stream, to the callbacks and the result", async () => {
  let heard = "";
  const onStdout = (text: string) => {
    heard += text;
  };
  const result = await commands.run("yes 🦀é | head -n 50000; echo why >&2", { onStdout });
  assert.deepEqual([result.exitCode, result.stderr], [0, "why\n"]);
  assert.ok(result.stdout === "🦀é\n".repeat(50000) && heard === result.stdout);
  assert.equal((await commands.run("printf 'a\\377b'")).stdout, "a\ufffdb");
});

test("a failure carries its status and output", async () => {
  await assert.rejects(commands.run("echo why >&2; exit 7"), { exitCode: 7, stderr: "why\n" });
});

test("the user, the folder and the variables can be chosen", async () => {
  const script = 'echo "$USER $PWD $WORD"';
  assert.equal((await commands.run(script)).stdout, "user /home/user created\n");
  const WORD = "'a' \"b\" $c %20 + \n ż";
  const chosen = await commands.run(script, { user: "root", cwd: "/tmp", envs: { WORD } });
  assert.equal(chosen.stdout, `root /tmp ${WORD}\n`);
  await assert.rejects(commands.run("true", { user: "stranger" }), AuthenticationError);
  await assert.rejects(commands.run("true", { cwd: "/nowhere" }), InvalidArgumentError);
});

test("a background command is listed until it is killed", async () => {
  const command = await commands.run("exec sleep infinity", { background: true, timeoutMs: 0 });
  assert.ok((await pids()).includes(command.pid));
  assert.equal(await command.kill(), true);
  await assert.rejects(command.wait(), { exitCode: -1 });
  assert.equal(await command.kill(), false);
  await assert.rejects(commands.connect(999_999), NotFoundError);
});

test("a rejoined command answers each piece of input until that is closed", async () => {
  const first = await commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  await first.disconnect();
  const cat = await commands.connect(first.pid);
  await cat.sendStdin("sent ");
  const input = commands.streamInput(cat.pid);
  for (const word of ["one ", "two"]) {
    await input.send(word);
    await eventually(() => cat.stdout.endsWith(word));
  }
  await input.close();
  await cat.closeStdin();
  assert.equal((await cat.wait()).stdout, "sent one two");
});

test("a command is killed at its timeout", async () => {
  const script = "exec sleep 999d";
  await assert.rejects(commands.run(script, { timeoutMs: 3000 }), TimeoutError);
  await eventually(async () => (await commands.list()).every(({ args }) => !args.includes(script)));
});

test("a terminal has its size, and is resized, rejoined and killed", async () => {
  let shown = "";
  const onData = (data: Uint8Array) => {
    shown += Buffer.from(data).toString();
  };
  const terminal = await pty.create({ rows: 24, cols: 80, onData, timeoutMs: 0 });
  const size = async () => {
    shown = "";
    await pty.sendInput(terminal.pid, Buffer.from('echo "<$(stty size)>"\n'));
    // Up to the next prompt, since until then readline can undo a resize.
    return (await eventually(() => shown.match(/<(\d+ \d+)>.*\$ /s)))[1];
  };
  assert.equal(await size(), "24 80");
  await terminal.disconnect();
  const again = await pty.connect(terminal.pid, { onData, timeoutMs: 0 });
  await pty.resize(terminal.pid, { rows: 50, cols: 132 });
  assert.equal(await size(), "50 132");
  assert.equal(await pty.kill(terminal.pid), true);
  await assert.rejects(again.wait(), { exitCode: -1 });
});
