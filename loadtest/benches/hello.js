// The function that Hearth and its peers run. With ON_STDIO it serves one connection there, as runsc cannot restore a host's socket.
const server = require("node:http").createServer((request, response) => response.end("Hello, world!\n"));

if (process.env.ON_STDIO) {
  server.emit("connection", require("node:stream").Duplex.from({ readable: process.stdin, writable: process.stdout }));
} else {
  server.listen(process.env.PORT, "127.0.0.1");
}
