// Runs a Node handler against Lambda's Runtime API: node lambda-runtime.mjs FILE.EXPORT
import fs from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import path from "node:path";
import { PassThrough } from "node:stream";
import { pathToFileURL } from "node:url";

const env = process.env;
const [host, port] = env.AWS_LAMBDA_RUNTIME_API.split(":");
const agent = new http.Agent({ keepAlive: true });
const STREAMS = Symbol.for("aws.lambda.runtime.handler.streaming");
const ERROR = "Lambda-Runtime-Function-Error";

function open(method, route, headers = {}) {
  const request = http.request({ host, port, agent, method, headers, path: `/2018-06-01/runtime/${route}` });
  const answer = new Promise((resolve, reject) => {
    request.on("error", reject).on("response", (response) => {
      const pieces = [];
      response.on("data", (piece) => pieces.push(piece));
      response.on("end", () => resolve({ headers: response.headers, body: Buffer.concat(pieces) }));
    });
  });
  return [request, answer];
}

function call(method, route, body) {
  const [request, answer] = open(method, route);
  request.end(body);
  return answer;
}

function describe(error) {
  console.error(error);
  if (!(error instanceof Error)) return JSON.stringify({ errorType: typeof error, errorMessage: `${error}`, trace: [] });
  return JSON.stringify({ errorType: error.name, errorMessage: error.message, trace: `${error.stack}`.split("\n") });
}

globalThis.awslambda = {
  streamifyResponse: (handler) => Object.assign(handler, { [STREAMS]: "response" }),
  HttpResponseStream: {
    from(stream, prelude) {
      stream.setContentType("application/vnd.awslambda.http-integration-response");
      stream.write(`${JSON.stringify(prelude)}\0\0\0\0\0\0\0\0`);
      return stream;
    },
  },
};

async function load(name) {
  const [stem, ...exports] = path.basename(name).split(".");
  const base = path.resolve(path.dirname(name), stem);
  const file = [".js", ".mjs", ".cjs"].map((ending) => base + ending).find(fs.existsSync);
  if (!file) throw new Error(`there is no ${base}.js, .mjs or .cjs`);
  const imported = await import(pathToFileURL(file));
  const root = createRequire(file).cache[file]?.exports ?? imported;
  const handler = exports.reduce((found, key) => found?.[key], root);
  if (typeof handler !== "function") throw new Error(`${file} exports no function ${exports.join(".")}`);
  return handler;
}

function contextOf(headers) {
  return {
    awsRequestId: headers["lambda-runtime-aws-request-id"],
    invokedFunctionArn: headers["lambda-runtime-invoked-function-arn"],
    clientContext: JSON.parse(headers["lambda-runtime-client-context"] ?? "null") ?? undefined,
    functionName: env.AWS_LAMBDA_FUNCTION_NAME,
    functionVersion: env.AWS_LAMBDA_FUNCTION_VERSION,
    memoryLimitInMB: env.AWS_LAMBDA_FUNCTION_MEMORY_SIZE,
    logGroupName: env.AWS_LAMBDA_LOG_GROUP_NAME,
    logStreamName: env.AWS_LAMBDA_LOG_STREAM_NAME,
    callbackWaitsForEmptyEventLoop: true,
    getRemainingTimeInMillis: () => headers["lambda-runtime-deadline-ms"] - Date.now(),
  };
}

// A handler answers through its promise, its callback or its context. A callback's answer, or none, holds once nothing is
// left to run.
function resultOf(handler, event, context) {
  return new Promise((succeed, fail) => {
    const done = (error, result) => (error == null ? succeed(result) : fail(error));
    const callback = (error, result) =>
      error == null && context.callbackWaitsForEmptyEventLoop ? void (idle = () => succeed(result)) : done(error, result);
    idle = succeed;
    const returned = handler(event, Object.assign(context, { succeed, fail, done }), callback);
    if (typeof returned?.then === "function") returned.then(succeed, fail);
  });
}

// The request begins with the first piece, as only then is the content type known.
async function streamTo(route, handler, event, context) {
  const headers = { "Lambda-Runtime-Function-Response-Mode": "streaming", Trailer: `${ERROR}-Type, ${ERROR}-Body` };
  const stream = Object.assign(new PassThrough(), { setContentType: (type) => (headers["Content-Type"] = type) });
  (async () => handler(event, stream, context))().then(
    () => (idle = () => stream.end()),
    (error) => setImmediate(() => stream.destroy(error ?? new Error("the handler failed"))),
  );
  let request, answer;
  const begin = () => ([request, answer] = request ? [request, answer] : open("POST", `${route}/response`, headers));
  try {
    for await (const piece of stream) await new Promise((resolve) => begin()[0].write(piece, resolve));
  } catch (error) {
    if (!request) throw error;
    request.addTrailers({ [`${ERROR}-Type`]: "Error", [`${ERROR}-Body`]: Buffer.from(describe(error)).toString("base64") });
  }
  begin()[0].end();
  await answer;
}

let idle = () => {};
process.on("beforeExit", () => idle());

let route = "init";
process.on("uncaughtException", (error) => call("POST", `${route}/error`, describe(error)).finally(() => process.exit(1)));

const handler = await load(process.argv[2]);
for (;;) {
  const { headers, body } = await call("GET", "invocation/next");
  const [event, context] = [JSON.parse(body), contextOf(headers)];
  route = `invocation/${context.awsRequestId}`;
  try {
    if (handler[STREAMS]) await streamTo(route, handler, event, context);
    else await call("POST", `${route}/response`, JSON.stringify(await resultOf(handler, event, context)) ?? "null");
  } catch (error) {
    await call("POST", `${route}/error`, describe(error));
  }
}
