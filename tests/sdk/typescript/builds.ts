// Template builds. The `images` suite runs this, and names an image in IMAGE.

import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { BuildError, Template } from "e2b";
import { create } from "./support.ts";

const image = process.env.IMAGE as string;
const fileContextPath = mkdtempSync(join(homedir(), "context-"));
mkdirSync(join(fileContextPath, "src"));
writeFileSync(join(fileContextPath, "src/a.txt"), "copied");

async function output(template: string, command: string): Promise<string> {
  const sandbox = await create({ template });
  return (await sandbox.commands.run(command, { timeoutMs: 0 })).stdout.trim();
}

test("a template is built from an image, and another from that", async () => {
  const first = Template({ fileContextPath }).fromImage(image).setWorkdir("/app").copy("src", ".");
  await Template.build(first, "first:v1");
  await Template.build(Template().fromTemplate("first:v1").runCmd("cp a.txt b.txt"), "second");
  assert.equal(await output("second", "pwd; cat b.txt"), "/app\ncopied");
  assert.deepEqual([await Template.exists("first"), await Template.exists("no")], [true, false]);
});

test("a Dockerfile is built, and its rebuild runs only the step that changed", async () => {
  const build = async (last: string) => {
    const text = `FROM ${image}\nCOPY src/*.txt /in/\nRUN echo ran first\nRUN echo ran ${last}`;
    const log: string[] = [];
    await Template.build(Template({ fileContextPath }).fromDockerfile(text), "third", {
      onBuildLogs: (entry) => log.push(entry.message),
    });
    return log.filter((line) => line.startsWith("ran "));
  };
  assert.deepEqual(await build("one"), ["ran first", "ran one"]);
  assert.deepEqual(await build("two"), ["ran two"]);
  assert.equal(await output("third", "cat /in/a.txt"), "copied");
});

test("a failing step is reported", async () => {
  const failing = Template().fromTemplate("second").runCmd("echo why; exit 7");
  await assert.rejects(Template.build(failing, "broken"), (error) => {
    assert.ok(error instanceof BuildError);
    assert.match(error.message, /step 1 .*exit status 7\nwhy/);
    return true;
  });
  assert.equal(await Template.exists("broken"), false);
});
