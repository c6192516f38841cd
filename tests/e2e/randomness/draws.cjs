// Answers with a value from each of Node's generators, in the main thread and in two workers.
const crypto = require("node:crypto");
const http = require("node:http");
const { once } = require("node:events");
const vm = require("node:vm");
const { Worker, isMainThread, parentPort } = require("node:worker_threads");

const context = vm.createContext();
vm.runInContext("0", context);

const draw = () => ({
  math: Math.random(),
  context: vm.runInContext("Math.random()", context),
  uuid: crypto.randomUUID(),
  integer: crypto.randomInt(2 ** 47),
  bytes: crypto.randomBytes(16).toString("hex"),
  webUuid: crypto.webcrypto.randomUUID(),
  webValues: crypto.webcrypto.getRandomValues(new Uint32Array(4)).join(),
  key: crypto.createECDH("prime256v1").generateKeys("hex"),
});

async function ask(worker) {
  worker.postMessage("draw");
  return (await once(worker, "message"))[0];
}

async function serve() {
  const birth = String(process.hrtime.bigint());
  const workers = [new Worker(__filename), new Worker(__filename, { env: { OWN: "1" } })];
  await Promise.all(workers.map((worker) => once(worker, "online")));
  const server = http.createServer(async (_, response) => {
    const threads = [draw(), ...(await Promise.all(workers.map(ask)))];
    const drawn = threads.flatMap((values) => Object.values(values));
    response.end(JSON.stringify({ birth, drawn, title: process.title }));
  });
  server.listen(process.env.PORT);
}

if (isMainThread) {
  serve();
} else {
  parentPort.on("message", () => parentPort.postMessage(draw()));
}
