"""HTTP requests as exact bytes, so that set-up and wrk send the very same thing."""

import json
import socket
import ssl
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from http.client import HTTPException, HTTPMessage, HTTPResponse
from typing import Any, Self

from . import Failure

HOST = "127.0.0.1"
# Room for a debug build to compile a large spec.
TIMEOUT_SECONDS = 300


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Address:
    port: int
    is_tls: bool = False
    host: str = HOST

    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.is_tls else 'http'}://{host}:{self.port}"

    def connect(self) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), TIMEOUT_SECONDS)
        if not self.is_tls:
            return connection
        context = ssl.create_default_context()
        # This program's own servers sign their own certificates.
        if self.host == HOST:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context.wrap_socket(connection, server_hostname=self.host)


@dataclass(frozen=True)
class Response:
    status: int
    headers: HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes = b""

    def with_header(self, name: str, value: str) -> Self:
        return replace(self, headers={**self.headers, name: value})

    def encode(self) -> bytes:
        length = {"Content-Length": str(len(self.body))} if self.body else {}
        lines = [f"{name}: {value}" for name, value in {"Host": HOST, **self.headers, **length}.items()]
        return "\r\n".join([f"{self.method} {self.target} HTTP/1.1", *lines, "", ""]).encode() + self.body

    def send(self, to: Address | socket.socket, expected: int | None = 200) -> Response:
        """On a connection of its own, unless it is given an open one. With no `expected`, any status will do."""
        try:
            with to.connect() if isinstance(to, Address) else nullcontext(to) as connection:
                connection.sendall(self.encode())
                with HTTPResponse(connection, method=self.method) as reader:
                    reader.begin()
                    response = Response(reader.status, reader.headers, reader.read())
        except (OSError, HTTPException) as error:
            raise Failure(f"{self.method} {self.target} got no response: {error}") from error
        if expected not in (None, response.status):
            raise Failure(f"{self.method} {self.target} got {response.status}, not {expected}: {response.body[:500]!r}")
        return response
