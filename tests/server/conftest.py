import json
import socket
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from decode.conftest import make_bundle
from openai import DefaultHttpxClient, OpenAI

from glassformer.server.serve import serve


@contextmanager
def _serving(model, **options):
    notes = []
    with serve(model, port=0, note=notes.append, **options) as server:

        def send(path, body=None, headers=None):
            """The status and the JSON of the reply."""
            connection = HTTPConnection("127.0.0.1", server.port, timeout=30)
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            reply = connection.getresponse()
            status, content = reply.status, reply.read()
            connection.close()
            return status, json.loads(content)

        def begin(path, body):
            """A socket that has sent a request, and has read nothing."""
            content, caller = json.dumps(body), socket.create_connection(("127.0.0.1", server.port))
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
            caller.sendall(f"{head}\r\n\r\n{content}".encode())
            return caller

        direct = DefaultHttpxClient(trust_env=False, verify=False)  # no proxy, and no TLS to set up
        settings = {"api_key": "any", "max_retries": 0, "timeout": 30, "http_client": direct}
        with OpenAI(base_url=f"{server.url}/v1", **settings) as client:
            yield SimpleNamespace(
                model=model, server=server, client=client, send=send, begin=begin, notes=notes
            )


@pytest.fixture(scope="session")
def serving():
    return _serving


@pytest.fixture(scope="module")
def served():
    """A random decoder that never ends its text, on a real port."""
    with _serving(make_bundle(encoder=False, context=200)) as served:
        yield served
