// Commands, terminals and files, with the JavaScript SDK.
const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");
const e2b = require("e2b");

const bytes = (text) => new TextEncoder().encode(text);

async function eventually(condition) {
  while (!(await condition())) await sleep(50); // the test has the deadline
}

async function foreground({ commands }) {
  let seen = "";
  const result = await commands.run("echo $A $B $USER $PWD; echo é >&2; cat", {
    envs: { B: "command" },
    user: "agent",
    cwd: "/tmp",
    onStdout: (text) => void (seen += text),
  });
  assert.deepEqual([result.stdout, result.stderr, seen], ["sandbox command agent /tmp\n", "é\n", result.stdout]);
  await assert.rejects(commands.run("exit 3"), { name: "CommandExitError", exitCode: 3 });
  await assert.rejects(commands.run("true", { cwd: "/missing" }), e2b.InvalidArgumentError);
  await assert.rejects(commands.run("sleep 1d", { timeoutMs: 1000 }), e2b.TimeoutError);
  await eventually(async () => (await commands.list()).length === 0);
}

async function background({ commands }) {
  const cat = await commands.run("echo early; cat", { background: true, stdin: true, timeoutMs: 0 });
  assert.deepEqual((await commands.list()).map((p) => p.pid), [cat.pid]);
  await cat.disconnect();
  await commands.sendStdin(cat.pid, "late\n");
  const input = commands.streamInput(cat.pid);
  await input.send("in ");
  await input.send(bytes("pieces\n"));
  await input.close();
  await commands.closeStdin(cat.pid);
  assert.equal((await (await commands.connect(cat.pid)).wait()).stdout, "early\nlate\nin pieces\n");

  const sleeper = await commands.run("sleep 1d", { background: true, timeoutMs: 0 });
  assert.equal(await sleeper.kill(), true);
  await assert.rejects(sleeper.wait(), { exitCode: 137 });
  assert.equal(await sleeper.kill(), false);
}

async function terminal({ pty, files }) {
  const shell = await pty.create({ rows: 30, cols: 100, timeoutMs: 0, onData() {} });
  await shell.disconnect();
  await pty.sendInput(shell.pid, bytes("stty size; touch /tmp/typed\r"));
  await eventually(() => files.exists("/tmp/typed"));

  let screen = "";
  const again = await pty.connect(shell.pid, { onData: (data) => void (screen += Buffer.from(data)) });
  await pty.resize(shell.pid, { rows: 40, cols: 120 });
  await pty.sendInput(shell.pid, bytes("stty size; exit\r"));
  await again.wait();
  assert.match(screen, /30 100\r\n.*40 120\r\n/s);
}

async function content({ files }) {
  const info = await files.write("a dir/é &+%.txt", "text", { user: "agent" });
  assert.equal(info.path, "/home/agent/a dir/é &+%.txt");
  assert.equal(await files.read(info.path), "text");
  await files.write(info.path, "");
  assert.equal(await files.read(info.path), "");

  const data = Uint8Array.from({ length: 2 << 20 }, (_, i) => i % 251);
  for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
    await files.write("/tmp/data", data.buffer, options);
    assert.deepEqual(await files.read("/tmp/data", { format: "bytes" }), data);
    await files.remove("/tmp/data");
  }
  await files.writeFiles([{ path: "/d/1", data: "1" }, { path: "/d/sub/2", data: new Blob(["2"]) }]);
  assert.equal(await new Response(await files.read("/d/sub/2", { format: "stream" })).text(), "2");
  await assert.rejects(files.read("/missing"), e2b.FileNotFoundError);
  await assert.rejects(files.write("/x", "", { user: "agent" }), /permission denied/);
  await files.write("/x", "", { metadata: { a: "b" } });
  assert.deepEqual((await files.getInfo("/x")).metadata, { a: "b" });
}

async function directories({ files }) {
  assert.deepEqual([await files.makeDir("/d/new"), await files.makeDir("/d/new")], [true, false]);
  const info = await files.rename("/d/1", "/d/new/1");
  assert.deepEqual([info.type, info.size, info.mode, info.owner], ["file", 1, 0o644, "root"]);
  assert.deepEqual((await files.list("/d", { depth: 2 })).map((e) => e.path), ["/d/new", "/d/new/1", "/d/sub", "/d/sub/2"]);

  const seen = [];
  const watcher = await files.watchDir("/d", (e) => void seen.push(`${e.type} ${e.name}`), { recursive: true });
  await files.remove("/d/sub/2");
  await eventually(() => seen.length > 0);
  assert.deepEqual(seen, ["remove sub/2"]);
  await watcher.stop();
}

async function signedURLs(sandbox) {
  const form = new FormData();
  form.append("file", new Blob(["by URL"]), "ignored");
  assert.equal((await fetch(await sandbox.uploadUrl("/tmp/signed"), { method: "POST", body: form })).status, 200);
  const url = await sandbox.downloadUrl("/tmp/signed", { useSignatureExpiration: 600 });
  assert.equal(await (await fetch(url)).text(), "by URL");
  assert.equal((await fetch(url + "0")).status, 401);
}

process.exitCode = 1; // or a promise that never settles would end the program with success
(async () => {
  const sandbox = await e2b.Sandbox.create({ timeoutMs: 3_600_000, envs: { A: "sandbox", B: "sandbox" } });
  for (const part of [foreground, background, terminal, content, directories, signedURLs]) await part(sandbox);
  await sandbox.kill();
  process.exitCode = 0;
})();
