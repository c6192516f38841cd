// A Jupyter kernel for JavaScript and TypeScript on Node.js. The arguments are the connection file and the language.
//
// Code runs in V8's mode for consoles, which allows `await` at the top and lets later code declare a name again.

"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const path = require("node:path");
const util = require("node:util");
const vm = require("node:vm");
const acorn = require("acorn");
const sucrase = require("sucrase");
const zeromq = require("zeromq");

/** @typedef {{ code: string, silent: boolean }} Content */
/** @typedef {{ identities: Buffer[], header: { msg_type?: string }, content: Content }} Request */
/** @typedef {{ start: number, end: number, text: string }} Edit */

const DELIMITER = "<IDS|MSG>";
/** The global function that stands in for `import`, which code from the inspector cannot use. */
const IMPORT = "__import";
/** The global function through which the inspector hands a value over. */
const RECEIVE = "__receive";
/** A line of a stack trace that is about the kernel, and not the user's code. */
const OWN_FRAME = /^\s+at .*(\/hearth\/|evalmachine|node:inspector|node:vm|node:internal\/vm)/;

const [connectionFile, language] = process.argv.slice(2);
const connection = JSON.parse(fs.readFileSync(connectionFile, "utf8"));
const sessionId = crypto.randomUUID();
// With no timeout, a send never waits, so output leaves even while the user's code blocks the event loop.
const shell = new zeromq.Router({ sendTimeout: 0, sendHighWaterMark: 0 });
const output = new zeromq.Publisher({ sendTimeout: 0, sendHighWaterMark: 0 });
const session = new inspector.Session();

/** The header of the request that output belongs to. */
let parentHeader = {};
let executionCount = 0;
/**
 * Ends the wait for the code that is running.
 * @type {(error: Error) => void}
 */
let interrupt = () => {};

/** @param {string[]} parts */
function sign(parts) {
  return crypto.createHmac("sha256", connection.key).update(parts.join("")).digest("hex");
}

/**
 * @param {zeromq.Router | zeromq.Publisher} socket
 * @param {Buffer[]} identities
 * @param {string} type
 * @param {object} content
 */
function send(socket, identities, type, content) {
  const header = { msg_id: crypto.randomUUID(), session: sessionId, msg_type: type, version: "5.3", date: new Date() };
  const parts = [header, parentHeader, {}, content].map((part) => JSON.stringify(part));
  socket.send([...identities, DELIMITER, sign(parts), ...parts]).catch(() => {});
}

/**
 * @param {string} type
 * @param {object} content
 */
function publish(type, content) {
  send(output, [], type, content);
}

/**
 * Returns undefined for a request with a wrong signature.
 * @param {Buffer[]} frames
 * @returns {Request | undefined}
 */
function parseRequest(frames) {
  const position = frames.findIndex((frame) => frame.toString() === DELIMITER);
  const [signature, ...parts] = frames.slice(position + 1, position + 6).map(String);
  if (signature !== sign(parts)) return undefined;
  return { identities: frames.slice(0, position), header: JSON.parse(parts[0]), content: JSON.parse(parts[3]) };
}

/**
 * Returns statements that do what an import declaration does.
 * @param {acorn.ImportDeclaration} declaration
 */
function importAsStatements({ source, specifiers, attributes }) {
  const options = attributes.length ? `, { with: { type: ${attributes[0].value.raw} } }` : "";
  const loaded = `(await ${IMPORT}(${source.raw}${options}))`;
  const bindings = specifiers.map((specifier) => {
    if (specifier.type === "ImportNamespaceSpecifier") return `const ${specifier.local.name} = ${loaded};`;
    const imported = specifier.type === "ImportSpecifier" ? specifier.imported : { name: "default" };
    const name = "name" in imported ? imported.name : imported.value;
    return `const ${specifier.local.name} = ${loaded}[${JSON.stringify(name)}];`;
  });
  return bindings.join(" ") || `void ${loaded};`;
}

/**
 * Returns `code` as a script without types or imports.
 * @param {string} code
 */
function toScript(code) {
  if (language === "typescript") {
    code = sucrase.transform(code, {
      transforms: ["typescript"],
      keepUnusedImports: true,
      disableESTransforms: true,
    }).code;
  }
  /** @type {acorn.Token[]} */
  const tokens = [];
  const options = { allowAwaitOutsideFunction: true, allowImportExportEverywhere: true, onToken: tokens };
  const program = acorn.parse(code, { ecmaVersion: "latest", ...options });

  /** @type {Edit[]} */
  const edits = [];
  for (const node of program.body) {
    if (node.type === "ImportDeclaration")
      edits.push({ start: node.start, end: node.end, text: importAsStatements(node) });
  }
  tokens.forEach(({ type, start, end }, index) => {
    const isCall = type === acorn.tokTypes._import && tokens[index + 1].type === acorn.tokTypes.parenL;
    if (isCall && tokens[index - 1]?.type !== acorn.tokTypes.dot) edits.push({ start, end, text: IMPORT });
  });
  edits.sort((one, other) => other.start - one.start);
  return edits.reduce((text, edit) => text.slice(0, edit.start) + edit.text + text.slice(edit.end), code);
}

/**
 * Returns the value that the inspector has described.
 * @param {inspector.Runtime.RemoteObject} described
 */
function valueOf({ objectId, value, unserializableValue }) {
  /** @type {unknown} */
  let received;
  Object.defineProperty(globalThis, RECEIVE, {
    value: (/** @type {unknown} */ one) => (received = one),
    configurable: true,
  });
  session.post("Runtime.evaluate", { expression: RECEIVE }, (_, receiver) => {
    const call = { objectId: receiver.result.objectId, functionDeclaration: "function (value) { this(value) }" };
    session.post("Runtime.callFunctionOn", { ...call, arguments: [{ objectId, value, unserializableValue }] });
  });
  return received;
}

/**
 * Runs a script. Its value is wrapped in an array, so that a promise stays one.
 * @param {string} expression
 * @returns {Promise<[unknown]>}
 */
function evaluate(expression) {
  return new Promise((resolve, reject) => {
    interrupt = reject;
    /** @type {inspector.Runtime.EvaluateParameterType & { replMode: boolean }} */
    const parameters = { expression, replMode: true, awaitPromise: true, objectGroup: "run" };
    const start = () =>
      session.post("Runtime.evaluate", parameters, (error, answer) => {
        if (error) reject(error);
        else if (answer.exceptionDetails) reject(valueOf(answer.exceptionDetails.exception ?? answer.result));
        else resolve([valueOf(answer.result)]);
      });
    // A listener for the signal could not run during an endless loop.
    vm.runInNewContext("start()", { start }, { breakOnSigint: true });
  });
}

/**
 * Runs a request's code, publishes its result or its error, and returns the reply.
 * @param {Content} content
 */
async function execute({ code, silent }) {
  if (!silent) publish("execute_input", { code, execution_count: ++executionCount });
  try {
    const [value] = await evaluate(toScript(code));
    if (value !== undefined && !silent) {
      const data = { "text/plain": util.inspect(value, { depth: 8, maxArrayLength: 1000, maxStringLength: null }) };
      publish("execute_result", { execution_count: executionCount, data, metadata: {} });
    }
    return { status: "ok", execution_count: executionCount };
  } catch (thrown) {
    const error = util.types.isNativeError(thrown)
      ? thrown
      : { name: "Error", message: util.inspect(thrown), stack: "" };
    const traceback = `${error.stack}`.split("\n").filter((line) => !OWN_FRAME.test(line));
    const report = { ename: error.name, evalue: error.message, traceback };
    publish("error", report);
    return { status: "error", execution_count: executionCount, ...report };
  } finally {
    session.post("Runtime.releaseObjectGroup", { objectGroup: "run" });
  }
}

/**
 * Publishes what is written to stdout or stderr.
 * @param {"stdout" | "stderr"} name
 */
function capture(name) {
  process[name].write = (/** @type {string | Uint8Array} */ chunk, /** @type {unknown[]} */ ...rest) => {
    publish("stream", { name, text: Buffer.from(chunk).toString() });
    const callback = rest.at(-1);
    if (typeof callback === "function") process.nextTick(callback);
    return true;
  };
}

/** Lets the user's code load modules as a script in the working folder would. */
function defineLoaders() {
  const filename = path.join(process.cwd(), "code.js");
  const importModuleDynamically = vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER;
  const load = vm.runInThisContext("(...given) => import(given[0], given[1])", { filename, importModuleDynamically });
  Object.assign(globalThis, { require: createRequire(filename), [IMPORT]: load });
}

async function main() {
  session.connect();
  defineLoaders();
  capture("stdout");
  capture("stderr");
  process.on("SIGINT", () => interrupt(new Error("the code was interrupted")));
  process.on("uncaughtException", (error) => console.error(error));
  // The server holds the other end of stdin for as long as it lives.
  process.stdin.on("end", () => process.exit()).resume();

  await shell.bind(`ipc://${connection.ip}-${connection.shell_port}`);
  await output.bind(`ipc://${connection.ip}-${connection.iopub_port}`);
  for await (const frames of shell) {
    const request = parseRequest(frames);
    if (!request) continue;
    parentHeader = request.header;
    publish("status", { execution_state: "busy" });
    if (request.header.msg_type === "execute_request") {
      send(shell, request.identities, "execute_reply", await execute(request.content));
    } else if (request.header.msg_type === "kernel_info_request") {
      const info = { status: "ok", protocol_version: "5.3", language_info: { name: language } };
      send(shell, request.identities, "kernel_info_reply", info);
    }
    publish("status", { execution_state: "idle" });
  }
}

main();
