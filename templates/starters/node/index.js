// A Hearth function: any program that serves HTTP on $PORT.
const http = require("node:http");

async function answer(request) {
  if (request.method === "POST") {
    return { received: Buffer.concat(await request.toArray()).toString() };
  }
  if (request.url === "/ready") {
    return { ready: true };
  }
  const name = new URLSearchParams(request.url.split("?")[1]).get("name") ?? "world";
  return { message: `Hello, ${name}!`, lucky_number: Math.floor(Math.random() * 1_000_000) };
}

http
  .createServer((request, response) => {
    answer(request).then(
      (value) => response.setHeader("Content-Type", "application/json").end(`${JSON.stringify(value)}\n`),
      (error) => response.destroy(error),
    );
  })
  .listen(process.env.PORT ?? 8080, "127.0.0.1");
