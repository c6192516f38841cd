// A Hearth function: any program that serves HTTP on $PORT.
const http = require("node:http");
const fs = require("node:fs");

// Each sandbox is a copy of one process, so Math.random and node:crypto would give the same in all. The kernel does not.
function randomBelow(limit) {
  const bytes = Buffer.alloc(4);
  const source = fs.openSync("/dev/urandom");
  fs.readSync(source, bytes);
  fs.closeSync(source);
  return bytes.readUInt32LE() % limit;
}

async function answer(request) {
  if (request.method === "POST") {
    return { received: Buffer.concat(await request.toArray()).toString() };
  }
  const name = new URLSearchParams(request.url.split("?")[1]).get("name") ?? "world";
  return { message: `Hello, ${name}!`, lucky_number: randomBelow(1_000_000) };
}

http
  .createServer((request, response) => {
    answer(request).then(
      (value) => response.setHeader("Content-Type", "application/json").end(`${JSON.stringify(value)}\n`),
      (error) => response.destroy(error),
    );
  })
  .listen(process.env.PORT ?? 8080, "127.0.0.1");
