// This is the function that Hearth and its peers run. If ON_STDIO is set, it serves one connection on stdin and stdout,
// because runsc cannot restore a socket of the host.
const server = require("node:http").createServer((request, response) => response.end("Hello, world!\n"));

if (process.env.ON_STDIO) {
  server.emit("connection", require("node:stream").Duplex.from({ readable: process.stdin, writable: process.stdout }));
} else {
  server.listen(process.env.PORT, "127.0.0.1");
}
