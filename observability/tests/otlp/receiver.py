"""Receives OTLP with OpenTelemetry's own messages and gRPC service.

Takes a folder with ca.crt, server.crt and server.key. Prints its ports, and then each
export, as lines of JSON. Stops when its input ends.
"""

import gzip
import json
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

TOKEN = "Bearer s3cret"
FOLDER = Path(sys.argv[1])


def report(request, **details):
    print(json.dumps(MessageToDict(request) | details), flush=True)


class Grpc(service.TraceServiceServicer):
    def Export(self, request, context):
        tokens = [v for k, v in context.invocation_metadata() if k == "authorization"]
        if tokens != [TOKEN]:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"refused {tokens}")
        report(request, via="grpc")
        return messages.ExportTraceServiceResponse()


class Http(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        tokens = self.headers.get_all("authorization")
        if tokens != [TOKEN]:
            return self.send_error(401, explain=f"refused {tokens}")
        if self.headers["content-type"] != "application/x-protobuf":
            return self.send_error(415)
        via = self.path
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
            via += " gzip"
        report(messages.ExportTraceServiceRequest.FromString(body), via=via)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def serve_http(client_certificates=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Http)
    if client_certificates is not None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(FOLDER / "server.crt", FOLDER / "server.key")
        tls.load_verify_locations(FOLDER / "ca.crt")
        tls.verify_mode = client_certificates
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def add_tls_port(server, client_ca=None):
    pair = [(FOLDER / name).read_bytes() for name in ("server.key", "server.crt")]
    tls = grpc.ssl_server_credentials([pair], client_ca, client_ca is not None)
    return server.add_secure_port("127.0.0.1:0", tls)


server = grpc.server(ThreadPoolExecutor(1))
service.add_TraceServiceServicer_to_server(Grpc(), server)
ports = {
    "grpc": server.add_insecure_port("127.0.0.1:0"),
    "grpc-tls": add_tls_port(server),
    "grpc-mtls": add_tls_port(server, (FOLDER / "ca.crt").read_bytes()),
    "http": serve_http(),
    "http-tls": serve_http(ssl.CERT_NONE),
    "http-mtls": serve_http(ssl.CERT_REQUIRED),
}
server.start()
print(json.dumps(ports), flush=True)
sys.stdin.read()
server.stop(None)
