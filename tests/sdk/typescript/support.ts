// What the TypeScript tests share. The parent process ends a wait that never does.

import { setTimeout as delay } from "node:timers/promises";
import { Sandbox, type SandboxOpts } from "e2b";

export const HOUR = 3_600_000;

export function create(options: SandboxOpts = {}): Promise<Sandbox> {
  return Sandbox.create({ timeoutMs: HOUR, requestTimeoutMs: HOUR, ...options });
}

/** Polls until `condition` gives something true, and returns that. */
export async function eventually<T>(condition: () => T | Promise<T>): Promise<NonNullable<T>> {
  for (;;) {
    const value = await condition();
    if (value) return value;
    await delay(50);
  }
}

/** Serves the folder `site` on the guest's loopback. */
export async function serve(sandbox: Sandbox, port: number): Promise<void> {
  const script = `python3 -u -m http.server ${port} --bind 127.0.0.1 --directory site`;
  const site = await sandbox.commands.run(script, { background: true, timeoutMs: 0 });
  await eventually(() => site.stdout.startsWith("Serving"));
  await site.disconnect();
}
