"""Takes spans by OTLP over HTTP, decodes them with OpenTelemetry's own messages, and answers a GET with all so far."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

spans = []


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        for span in (span for group in export.resource_spans for scope in group.scope_spans for span in scope.spans):
            ids = {"trace": span.trace_id.hex(), "id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
            attributes = {pair.key: pair.value.string_value or pair.value.int_value for pair in span.attributes}
            spans.append({"name": span.name, **ids, **attributes})
        self.answer(b"")

    def do_GET(self):
        self.answer(json.dumps(spans).encode())

    def answer(self, body):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


server = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
