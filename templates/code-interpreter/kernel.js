// Runs pieces of JavaScript in one scope: node kernel.js MARKER. The protocol is that of kernel.py.
"use strict";

const { Session } = require("node:inspector");
const { createRequire } = require("node:module");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const marker = process.argv.pop();
const [out, err] = [process.stdout, process.stderr].map((stream) => stream.write.bind(stream));
const emit = (event, write = out) => write(`${marker}${JSON.stringify(event)}\n`);

// The inspector evaluates as a console does: with await at the top level, and names that may be declared again.
const session = new Session();
session.connect();
const post = util.promisify(session.post).bind(session);
const hidden = (globalThis[Symbol.for("kernel")] = {});

// valueOf returns the value that the inspector describes.
async function valueOf({ objectId, unserializableValue, value }) {
  if (!objectId) return unserializableValue ? vm.runInThisContext(unserializableValue) : value;
  await post("Runtime.callFunctionOn", { objectId, functionDeclaration: 'function () { globalThis[Symbol.for("kernel")].value = this }' });
  await post("Runtime.releaseObject", { objectId });
  return hidden.value;
}

let interrupt = () => {};

async function evaluate(expression) {
  const { result, exceptionDetails } = await new Promise((resolve, reject) => {
    interrupt = () => reject(new Error("the code was interrupted"));
    hidden.start = () => post("Runtime.evaluate", { expression, replMode: true, awaitPromise: true }).then(resolve, reject);
    vm.runInThisContext('globalThis[Symbol.for("kernel")].start()', { breakOnSigint: true });
  });
  if (exceptionDetails) throw await valueOf(exceptionDetails.exception);
  return valueOf(result);
}

function show(value, isMain) {
  const result = { type: "result", is_main_result: isMain, text: typeof value === "string" ? value : util.inspect(value) };
  try {
    const isData = Array.isArray(value) || value?.constructor === Object;
    emit(isData ? { ...result, json: value } : result);
  } catch {
    emit(result); // it has a cycle or a BigInt
  }
}

async function execute({ code, env }) {
  const before = { ...process.env };
  Object.assign(process.env, env);
  try {
    const value = await evaluate(code);
    if (value !== undefined) show(value, true);
  } catch (error) {
    const text = util.inspect(error);
    const traceback = text.split(/\n +at Session\.post/)[0];
    emit({ type: "error", name: String(error?.name ?? "Error"), value: String(error?.message ?? text), traceback });
  }
  for (const name of Object.keys(env)) {
    if (name in before) process.env[name] = before[name];
    else delete process.env[name];
  }
  emit({ type: "end" });
  emit({ type: "end" }, err);
}

async function main() {
  globalThis.require = createRequire(`${process.cwd()}/`);
  globalThis.display = (...values) => values.forEach((value) => show(value, false));
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => console.error(error));
  for await (const line of readline.createInterface({ input: process.stdin })) await execute(JSON.parse(line));
  process.exit();
}

main();
