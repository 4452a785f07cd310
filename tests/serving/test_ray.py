import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from frcnn.jobs.cluster import LOOPBACK, split_into_blocks
from frcnn.jobs.tasks import Task
from frcnn.media.origins import Origin
from tests.helpers import ROOT, STORED_ONNX, records, run, start

pytest.importorskip("ray")


@pytest.fixture
def job(tmp_path, photos):
    (folder := tmp_path / "job").mkdir()
    for i in range(400):
        (folder / f"{i:03}.png").symlink_to(photos / f"belt-{i % 6}.png")
    (folder / "100b.png").write_text("broken")
    return folder


def assert_same_records(found, expected):
    assert [line["source"] for line in found] == [line["source"] for line in expected]
    for a, b in zip(found, expected, strict=True):
        assert a.get("error") == b.get("error")
        boxes = [[x for d in line.get("detections", ()) for x in d["box"]] for line in (a, b)]
        assert boxes[0] == pytest.approx(boxes[1], abs=1e-3)
        masks = [[d.get("mask") for d in line.get("detections", ())] for line in (a, b)]
        assert masks[0] == masks[1]


def descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


def wait_for_output(process, path):
    while not (path.exists() and path.stat().st_size):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


def test_a_local_cluster_gives_the_same_results_and_stays_on_loopback(job, tmp_path):
    process = start("predict", STORED_ONNX, "job", "--ray", "-o", "out.jsonl", cwd=tmp_path)
    wait_for_output(process, tmp_path / "out.jsonl")
    family = [process.pid, *descendants(process.pid)]
    assert not [pid for pid in family if "dashboard.py" in command_line(pid)]
    hosts = {host for pid in family for host in listening_hosts(pid)}
    assert hosts - {"::1"} == {"127.0.0.1"}
    assert process.communicate()[1].splitlines()[-1] == "Error: 1 of 401 inputs failed."
    expected = start("predict", STORED_ONNX, "job", cwd=tmp_path).communicate()[0]
    assert_same_records(records((tmp_path / "out.jsonl").read_text()), records(expected))


def listening_hosts(pid):
    psutil = pytest.importorskip("ray.thirdparty_files.psutil")
    with contextlib.suppress(psutil.Error):
        for socket in psutil.Process(pid).net_connections("tcp"):
            if socket.status == "LISTEN":
                yield socket.laddr.ip.removeprefix("::ffff:")


@contextlib.contextmanager
def two_nodes():
    command = [sys.executable, "-m", "tests.serving.two_nodes"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as nodes:
        yield nodes, next(line for line in nodes.stdout if line.startswith("127.")).strip()


def workers_of(nodes):
    return [pid for pid in descendants(nodes.pid) if "MapWorker" in command_line(pid)]


@pytest.mark.slow
def test_a_killed_worker_on_a_two_node_cluster_costs_nothing(job, tmp_path):
    """One node claims a GPU. With no CUDA provider there, `auto` must leave it, as without Ray."""
    with two_nodes() as (nodes, address):
        environment, out = os.environ | LOOPBACK | {"RAY_ADDRESS": address}, tmp_path / "out.jsonl"
        process = start("predict", STORED_ONNX, job, "--ray", "-o", out, env=environment)
        wait_for_output(process, out)
        first, _ = workers_of(nodes)
        os.kill(first, signal.SIGKILL)
        process.communicate()
    expected = run("predict", STORED_ONNX, job, code=1).stdout
    assert_same_records(records(out.read_text()), records(expected))


def test_each_video_is_a_block_of_its_own():
    names = ["a.jpg", "b.jpg", "c.mp4", "d.mp4", "e.jpg"]
    blocks = split_into_blocks([Task(Origin.parse(name)) for name in names])
    assert list(map(len, blocks)) == [2, 1, 1, 1]


def test_masks_and_keypoints_come_back_from_the_workers(export_demo, photos):
    model = export_demo("fp32", "cpu", heads=True)
    spread = records(start("predict", model, photos, "--ray").communicate()[0])
    assert_same_records(spread, records(run("predict", model, photos).stdout))
    assert {"mask", "keypoints"} < spread[0]["detections"][0].keys()
