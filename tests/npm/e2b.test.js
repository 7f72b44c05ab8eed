// E2B's clients from npm, unmodified. scripts/node-test.sh runs this.
import assert from "node:assert/strict";
import { test } from "node:test";

import { Sandbox as Notebook } from "@e2b/code-interpreter";
import { CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, Template, TimeoutError } from "e2b";
import { Sandbox as OldestSandbox } from "e2b-oldest";

for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL"]) assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:/);
const timeoutMs = 3_600_000;

test("commands, terminals, files and watches", async (t) => {
  const sandbox = await Sandbox.create({ timeoutMs });
  t.after(() => sandbox.kill());
  assert.equal((await sandbox.commands.run("echo $K", { envs: { K: "é" } })).stdout, "é\n");
  await assert.rejects(sandbox.commands.run("exit 3"), CommandExitError);
  await assert.rejects(sandbox.commands.run("sleep 1000", { timeoutMs: 1000 }), TimeoutError);

  let screen = "";
  const terminal = await sandbox.pty.create({ rows: 33, cols: 99, onData: (data) => (screen += Buffer.from(data)) });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /33 99/);

  await sandbox.files.write([{ path: "top/a", data: "1" }, { path: "top/in/b", data: "2" }]);
  assert.deepEqual((await sandbox.files.list("top")).map((entry) => entry.name), ["a", "in"]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("top/in/b"))).text(), "2");
  await assert.rejects(sandbox.files.read("none"), FileNotFoundError);
  const seen = Promise.withResolvers();
  const watch = await sandbox.files.watchDir("top", seen.resolve);
  await sandbox.files.makeDir("top/new");
  assert.equal((await seen.promise).name, "new");
  await watch.stop();
});

test("a sandbox's life", async () => {
  const metadata = { "client é": "npm & co" };
  const sandbox = await Sandbox.create({ timeoutMs, metadata });
  assert.deepEqual((await Sandbox.list({ query: { metadata } }).nextItems()).map((it) => it.metadata), [metadata]);
  await sandbox.files.write("state", "kept");
  await sandbox.setTimeout(timeoutMs);
  await sandbox.updateNetwork({ allowInternetAccess: false });
  await sandbox.pause();
  assert.equal(await sandbox.isRunning(), false);
  const { snapshotId } = await (await Sandbox.connect(sandbox.sandboxId, { timeoutMs })).createSnapshot();
  for (const copy of [...(await sandbox.fork()), await Sandbox.create(snapshotId), sandbox]) {
    assert.equal(await copy.files.read("state"), "kept");
    await copy.kill();
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), SandboxNotFoundError);
});

for (const [age, Client] of [["oldest", OldestSandbox], ["newest", Sandbox]]) {
  test(`the common calls of the ${age} client in the documented range`, async () => {
    const metadata = { age };
    const made = await Client.create({ timeoutMs, metadata, envs: { PATH: "/own:/usr/bin" } });
    await made.files.write("note", "kept");
    await made.betaPause();
    const sandbox = await Client.connect(made.sandboxId, { timeoutMs });
    assert.equal((await sandbox.commands.run("cat note; echo $PATH")).stdout, "kept/own:/usr/bin\n");
    assert.equal(await sandbox.files.read("note"), "kept");
    await sandbox.setTimeout(timeoutMs);
    const listed = await Client.list({ query: { metadata } }).nextItems();
    assert.deepEqual(listed.map((it) => it.sandboxId), [made.sandboxId]);
    await sandbox.kill();
  });
}

test("a template's build", async (t) => {
  await Template.build(Template().fromBaseImage().copy("package.json", "/srv/").runCmd("cp /srv/package.json own"), "from-npm");
  t.after(() => Sandbox.deleteSnapshot("from-npm"));
  const sandbox = await Sandbox.create("from-npm");
  t.after(() => sandbox.kill());
  assert.match(await sandbox.files.read("own"), /e2b/);
});

test("code", async (t) => {
  const notebook = await Notebook.create({ timeoutMs, requestTimeoutMs: timeoutMs });
  t.after(() => notebook.kill());
  const ran = await notebook.runCode("import pandas; print('out'); pandas.DataFrame({'n': [1]})");
  assert.deepEqual([ran.logs.stdout, ran.results[0].data], [["out\n"], { n: [1] }]);
  assert.equal((await notebook.runCode("1 / 0")).error.name, "ZeroDivisionError");
  const context = await notebook.createCodeContext({ language: "bash", cwd: "/tmp" });
  assert.deepEqual((await notebook.runCode("pwd", { context })).logs.stdout, ["/tmp\n"]);
});
