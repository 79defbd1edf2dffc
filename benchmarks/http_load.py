"""Start a server on the loopback address, and send it requests from a client that takes little processor time."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection

import numpy as np
import orjson
import psutil

ADDRESS = "127.0.0.1"
FUSELINE = [sys.executable, "-m", "fuseline", "serve"]
PATH = "/v2/models/model/infer"


def get(port, path):
    with contextlib.closing(HTTPConnection(ADDRESS, port, timeout=30)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read()


def is_ready(port, path):
    with contextlib.suppress(ConnectionError):
        return get(port, path)[0] == 200


@contextlib.contextmanager
def running(command, ready="/v2/health/ready", patience=600):
    """Gives the server's process and its port, which is added to the command after --port."""
    with socket.create_server((ADDRESS, 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        server = psutil.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + patience
            while not is_ready(port, ready):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"The server did not start:\n{log.read()}")
                time.sleep(0.2)
            yield server, port
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [server, *server.children(recursive=True)]
                server.terminate()
                for process in psutil.wait_procs(family, 15)[1]:
                    process.kill()


def request(name, arrays):
    """The bytes of a request that has integers in JSON, and asks for binary outputs."""
    inputs = [{"name": key, "datatype": "INT64", "shape": x.shape, "data": x.ravel()} for key, x in arrays.items()]
    message = {"id": name, "inputs": inputs, "parameters": {"binary_data_output": True}}
    body = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
    head = f"POST {PATH} HTTP/1.1\r\nHost: {ADDRESS}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


class Client:
    """One connection, with one request at a time."""

    def __init__(self, port):
        self.port = port

    async def __aenter__(self):
        self.reader, self.writer = await asyncio.open_connection(ADDRESS, self.port, limit=1 << 20)
        return self

    async def __aexit__(self, *exception):
        self.writer.close()

    async def ask(self, request):
        """The reply's id, and its one float32 output."""
        self.writer.write(request)
        status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).lower().split(b"\r\n")
        headers = dict(line.split(b": ", 1) for line in lines if line)
        body = await self.reader.readexactly(int(headers[b"content-length"]))
        if status.split()[1] != b"200":
            raise RuntimeError(f"a request got {status.decode()}: {body.decode()}")
        size = int(headers[b"inference-header-content-length"])
        message = orjson.loads(body[:size])
        return message["id"], np.frombuffer(body, np.float32, offset=size).reshape(message["outputs"][0]["shape"])
