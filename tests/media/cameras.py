"""A stand-in for network cameras and file servers, on loopback."""

import http.server
import io
import itertools
import threading
import time
from contextlib import contextmanager, suppress

import av
import numpy as np

from tests.helpers import scene


def transport_stream(count):
    with av.open(data := io.BytesIO(), "w", "mpegts") as file:
        options = {"g": "5", "tune": "zerolatency"}
        stream = file.add_stream("libx264", 25, options, width=160, height=120)
        for i in range(count):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene(0, (120, 160)), i, 1))))
        file.mux(stream.encode(None))
    return data.getvalue()


@contextmanager
def serving(answer):
    """Yields an address. `answer(handler, number)` writes the reply to each request, from 0."""
    numbers = itertools.count()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                answer(self, next(numbers))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def send(handler, data, *, as_file=False, seconds=0, ends=True):
    """A camera's reply has no length, and takes its time."""
    handler.send_response(200)
    handler.send_header(
        *("Content-Length", len(data)) if as_file else ("Transfer-Encoding", "chunked")
    )
    handler.end_headers()
    for start in range(0, len(data), 1880):
        part = data[start : start + 1880]
        handler.wfile.write(part if as_file else b"%x\r\n%s\r\n" % (len(part), part))
        time.sleep(seconds * 1880 / len(data))
    if ends and not as_file:
        handler.wfile.write(b"0\r\n\r\n")
