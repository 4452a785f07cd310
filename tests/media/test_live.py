"""Cameras, streams and URLs."""

import json
import os
import re
import signal
import time
from contextlib import suppress

import av
import pytest
from click.testing import CliRunner

from frcnn import Detector, FrcnnError
from frcnn.cli import main
from frcnn.core.urls import public_name
from frcnn.media import live, video
from frcnn.media.images import load_frame
from frcnn.media.live import LiveFeeds
from frcnn.media.origins import Origin
from frcnn.media.video import Video
from tests.helpers import STORED_ONNX, records, run, start, wait_for_lines
from tests.media.cameras import send, serving, transport_stream


@pytest.fixture(scope="module")
def clip():
    return transport_stream(200)


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(live, "_RETRY_S", 0.02)


def predict(*words, **options):
    return run("predict", STORED_ONNX, *words, **options)


def test_a_file_by_url_gives_every_frame_and_resumes_without_repeats(tmp_path):
    clip = transport_stream(50)
    with serving(lambda handler, _: send(handler, clip, as_file=True)) as host:
        urls, out = (
            [f"http://{host}/a.ts?channel={n}&token=old" for n in (1, 2)],
            tmp_path / "r.jsonl",
        )
        predict(*urls, "-o", out)
        first = records(out.read_text())
        predict(*(url.replace("old", "new") for url in urls), "-o", out, "--resume")
    assert [line["frame"] for line in first] == [*range(50)] * 2
    assert [first[i]["source"] for i in (0, -1)] == [
        f"http://{host}/a.ts?channel={n}" for n in (1, 2)
    ]
    assert records(out.read_text()) == first


def test_a_live_source_drops_old_frames(clip):
    with serving(lambda handler, _: send(handler, clip)) as host:
        feeds, indices = LiveFeeds(0), []
        feeds.add(Video(Origin.parse(f"http://{host}/live")))
        for ((_, frame),) in feeds:
            indices.append(frame.index)
            time.sleep(0.2)
    assert indices[-1] == 199
    assert len(indices) < 100


@pytest.mark.parametrize("trouble", ["drops", "stalls", "has a bad frame"])
def test_a_camera_that_falters_is_followed_until_it_stays_away(clip, trouble, monkeypatch):
    monkeypatch.setattr(video, "_TIMEOUT_S", 3)
    middle = len(clip) // 376 * 188

    def answer(handler, number):
        if number not in (0, 2):
            return handler.send_error(503)
        harm = trouble == "has a bad frame"
        send(
            handler, clip[:middle] + bytes(940) + clip[middle + 940 :] if harm else clip, ends=False
        )
        time.sleep(10 * (trouble == "stalls" and number == 0))

    with serving(answer) as host:
        *good, last = records(predict(f"http://{host}/live", "--reconnect", 2, code=1).stdout)
    numbers, times = ([line[key] for line in good] for key in ("frame", "time"))
    assert (numbers, times) == (sorted(set(numbers)), sorted(times))
    assert numbers[-1] > 380
    assert "did not come back in 2 s" in last["error"]


def test_two_cameras_run_together_in_shared_batches(clip, monkeypatch):
    sizes, stream = [], Detector.stream

    def slowly(self, frames, *more, **options):
        sizes.append(len(frames))
        time.sleep(0.1)
        return stream(self, frames, *more, **options)

    monkeypatch.setattr(Detector, "stream", slowly)
    with serving(lambda handler, _: send(handler, clip * 3, seconds=4)) as host:
        urls = [f"http://{host}/live?view={view}" for view in "ab"]
        lines = records(predict(*urls, "--reconnect", 0).stdout)
    assert {line["source"] for line in lines} == {f"http://{host}/live", f"http://{host}/live#2"}
    assert 2 in sizes


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_recording_survives_any_stop_and_the_next_run(clip, tmp_path, stop):
    out, folder = tmp_path / "r.jsonl", tmp_path / "drawn"
    with serving(lambda handler, _: send(handler, clip, seconds=2)) as host:
        words = ["predict", STORED_ONNX, f"http://{host}/live", "-o", out, "--draw", folder]
        process = start(*words)
        wait_for_lines(out, 40)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
        (recording,), kept = folder.glob("*.mp4"), records(out.read_text())
        with av.open(recording) as file:
            assert sum(1 for _ in file.decode()) >= len(kept) - 30 * (stop == signal.SIGKILL)
        first = recording.read_bytes()
        assert "--resume" in run(*words, code=1).stderr
        run(*words, "--resume", "--reconnect", 0)
    assert (recording.read_bytes(), len(list(folder.glob("*.mp4")))) == (first, 2)
    lines = records(out.read_text())
    assert lines[: len(kept)] == kept
    assert lines[len(kept)]["frame"] > kept[-1]["frame"]


def test_a_camera_that_is_down_leaves_earlier_results_alone(clip, tmp_path):
    def answer(handler, number):
        handler.send_error(503) if number else send(handler, clip)

    with serving(answer) as host:
        words = [f"http://{host}/live", "-o", out := tmp_path / "r.jsonl", "--reconnect", 0]
        predict(*words)
        earlier = out.read_text()
        for _ in range(2):
            assert "is as it was" in predict(*words, code=1).stderr
    assert out.read_text() == earlier


@pytest.mark.parametrize(
    "url",
    [
        "http://me:SECRET@{}/feed",
        "http://me:a/SECRET@{}/feed",
        "http://me:SECRET?#@x@{}/feed",
        "http://{}/user=admin&password=SECRET&channel=1",
        "http://{}/user=admin_password=SECRET_channel=1_stream=0.sdp",
        "http://{}/live/SECRET",
        "http://{}/SECRET/index.m3u8?x=SECRET#SECRET",
        "http://{}/feed?token=a@SECRET",
        "http:/me:SECRET@{}/feed",
        "http//me:SECRET@{}/feed",
        "me:SECRET@{}/feed",
    ],
)
def test_a_secret_reaches_no_result_message_or_file_name(url, clip, tmp_path):
    labels = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": []}
    (dataset := tmp_path / "labels.json").write_text(json.dumps(labels))
    with serving(lambda handler, _: send(handler, clip[:18800], as_file=True)) as host:
        url = url.format(host)
        # With these passwords a URL names another host, so it goes only where it is not opened.
        opened = (
            []
            if re.search("me:a/|SECRET[?]#", url)
            else [["predict", STORED_ONNX, url, "-o", tmp_path / "r.jsonl", "--draw", tmp_path]]
        )
        for words in (
            *opened,
            ["predict", STORED_ONNX, url, "--format", "coco", "--dataset", dataset],
            ["predict", url, "a.jpg"],
            ["info", STORED_ONNX, url],
            ["eval", STORED_ONNX, url],
        ):
            assert (
                "SECRET"
                not in CliRunner()
                .invoke(main, list(map(str, words)), catch_exceptions=False)
                .output
            )
    for file in tmp_path.iterdir():
        assert b"SECRET" not in os.fsencode(file.name) + file.read_bytes()
    with pytest.raises(FrcnnError) as caught:
        load_frame(url)
    assert "SECRET" not in str(caught.value)
    with suppress(FrcnnError):
        assert "SECRET" not in f"{Origin.parse(url)} {Origin.parse(url)!r}"


def test_the_harmless_parts_of_a_url_are_shown():
    assert (
        public_name("rtsp://me:p@ss@camera:554/Streaming/Channels/101?token=1")
        == "rtsp://camera:554/Streaming/Channels/101"
    )
