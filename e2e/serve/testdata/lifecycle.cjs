// A sandbox's life, through the JavaScript SDK.
const assert = require("node:assert/strict");
const { Sandbox, AuthenticationError, NotFoundError } = require("e2b");

async function listed(query) {
  const found = [];
  for (const pages = Sandbox.list({ query, limit: 1 }); pages.hasNext; ) {
    found.push(...(await pages.nextItems()).map((info) => info.sandboxId));
  }
  return found;
}

async function main() {
  const metadata = { "a b&c=d": "50% + ${HOME} é" };
  const first = await Sandbox.create({ timeoutMs: 1_000_000, metadata, envs: { GREETING: "hi" } });
  const second = await Sandbox.create();
  assert.equal((await first.commands.run('echo "$GREETING"')).stdout, "hi\n");
  await first.files.write("/tmp/note", "kept");

  const info = await first.getInfo();
  assert.deepEqual([info.templateId, info.state, info.metadata], ["base", "running", metadata]);
  assert.deepEqual(await listed(), [second.sandboxId, first.sandboxId]);
  assert.deepEqual(await listed({ metadata }), [first.sandboxId]);

  const again = await Sandbox.connect(first.sandboxId);
  assert.equal(await again.files.read("/tmp/note"), "kept");
  await first.setTimeout(600_000);
  const left = (await first.getInfo()).endAt - Date.now();
  assert.ok(300_000 < left && left <= 600_000, `${left} ms are left`);
  assert.ok((await first.getMetrics()).at(-1).memUsed > 0);
  assert.equal(await (await fetch(await first.downloadUrl("/tmp/note"))).text(), "kept");

  await assert.rejects(Sandbox.create({ apiKey: "e2b_" + "0".repeat(40) }), AuthenticationError);
  await assert.rejects(Sandbox.create("no-such"), /there is no template "no-such"/);

  await Promise.all([first.kill(), second.kill()]);
  assert.equal(await first.isRunning(), false);
  await assert.rejects(Sandbox.connect(first.sandboxId), NotFoundError);
  assert.deepEqual(await listed(), []);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
