"""Runs the real Triton that nvidia-pytriton holds, on loopback."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
from tritonclient import grpc


@contextlib.contextmanager
def serve(repository, scratch):
    """Yields the server's gRPC address, and its HTTP one."""
    home = Path(importlib.util.find_spec("pytriton").origin).with_name("tritonserver")
    backends = shutil.copytree(home / "backends", scratch / "backends")
    stub = home / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
    shutil.copy(stub, backends / "python")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, http_port = a.getsockname()[1], b.getsockname()[1]
    libraries = [
        sysconfig.get_config_var("LIBDIR"),
        *map(str, home.parent.parent.glob("*triton*.libs")),
    ]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [
        home / "bin/tritonserver",
        "--model-repository",
        repository,
        "--backend-directory",
        backends,
    ]
    command += [
        "--http-address=127.0.0.1",
        f"--http-port={http_port}",
        "--allow-metrics=false",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
    ]
    with (scratch / "triton.log").open("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while "Started HTTP" not in (text := Path(log.name).read_text()):
                assert server.poll() is None, text
                assert time.monotonic() < deadline, text
                time.sleep(0.1)
            yield f"127.0.0.1:{port}", f"127.0.0.1:{http_port}"
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()


def ask(client, *images):
    tensor = grpc.InferInput("image", [len(images), 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[image] for image in images], object))
    return client.infer("frcnn", [tensor])
