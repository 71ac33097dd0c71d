// Fork a running sandbox with E2B's official SDK, on Node 22.19 or later:
//
//   npm install e2b
//   eval "$(aenv env)"
//   node quickstart.mts

import { Sandbox } from "e2b";

// Without these the SDK would talk to E2B's cloud.
if (!process.env.E2B_API_URL || !process.env.E2B_SANDBOX_URL) {
  throw new Error('Point the SDK at your server first: eval "$(aenv env)"');
}

const parent = await Sandbox.create();
const sandboxes = [parent];
try {
  await parent.files.write("story.txt", "Once upon a time");

  // Each child starts, or fails, by itself.
  const forks = await parent.fork({ count: 3 });
  const children = forks.filter((fork) => fork instanceof Sandbox);
  sandboxes.push(...children);
  const failure = forks.find((fork) => fork instanceof Error);
  if (failure) throw failure;

  const tell = (child: Sandbox, index: number) =>
    child.commands.run('echo ", $ENDING" >> story.txt', { envs: { ENDING: `ending ${index}` } });
  await Promise.all(children.map(tell));

  for (const sandbox of sandboxes) {
    console.log(`${sandbox.sandboxId}: ${(await sandbox.files.read("story.txt")).trim()}`);
  }
} finally {
  await Promise.all(sandboxes.map((sandbox) => sandbox.kill()));
}
