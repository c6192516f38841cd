// A handler that streams, and answers by its path.
const fs = require("node:fs");

exports.streams = awslambda.streamifyResponse(async (event, stream) => {
  if (event.rawPath === "/early") throw new RangeError("at once");
  if (event.rawPath === "/bare") return void stream.end("bare");
  stream = awslambda.HttpResponseStream.from(stream, { statusCode: 201, headers: { "X-Thing": "kept" }, cookies: ["a=1"] });
  stream.write("first");
  while (!fs.existsSync("/tmp/go")) await new Promise((resolve) => setTimeout(resolve, 20));
  if (event.rawPath === "/late") throw new TypeError("halfway");
  stream.end("second");
});

exports.nested = {
  callback(event, context, done) {
    const story = [context.functionName];
    setTimeout(() => story.push(event.rawPath), 50);
    done(event.body && new RangeError(event.body), story);
  },
};
