from fractions import Fraction

import av
import numpy as np
import pytest

from frcnn import FrcnnError
from frcnn.media.origins import Origin
from frcnn.media.video import Damage, Video, VideoFrame
from tests.helpers import STORED_ONNX, records, run, scene

NTSC = Fraction(30000, 1001)


def video_at(place):
    return Video(Origin.parse(place))


def write_clip(path, frames, *, codec="libx264", rotation=0, audio=False, stamps=None, **opening):
    with av.open(str(path), "w", **opening) as file:
        video = file.add_stream(codec, NTSC)
        video.codec_context.height, video.codec_context.width = frames[0].shape[:2]
        if rotation:
            video.set_display_rotation(rotation)
        sound = file.add_stream("aac", 8000, layout="mono") if audio else None
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = stamps[i] if stamps else i, 1 / NTSC
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 80_000), "float32"), "fltp", "mono")
            silence.sample_rate = 8000
            file.mux([*sound.encode(silence), *sound.encode(None)])
    return path


@pytest.fixture(scope="module")
def frames():
    return [scene(seed, (120, 160)) for seed in range(8)]


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_rotated_clip_is_read_and_drawn_upright(tmp_path, frames, rotation):
    stored = [np.rot90(frame, -rotation // 90) for frame in frames]
    clip = write_clip(tmp_path / "clip.mp4", stored, rotation=rotation)
    lines = records(
        run("predict", STORED_ONNX, clip, "--draw", tmp_path / "out", "--conf", 1).stdout
    )
    assert {(line["height"], line["width"]) for line in lines} == {(120, 160)}
    for video in (clip, tmp_path / "out/clip.mp4"):
        first = next(iter(video_at(video))).pixels
        assert np.abs(first.astype(int) - frames[0]).mean() < 8


def test_times_are_true_and_the_rate_is_written_back(tmp_path, frames):
    stamps = [0, 1, 2, 3, 4, 5, 150, 151]  # Five seconds of nothing but sound.
    clip = write_clip(tmp_path / "clip.mp4", frames, audio=True, stamps=stamps)
    lines = records(run("predict", STORED_ONNX, clip, "--draw", tmp_path / "out").stdout)
    assert [line["frame"] for line in lines] == list(range(8))
    assert [line["time"] for line in lines] == pytest.approx([s / NTSC for s in stamps], abs=1e-5)
    drawn = video_at(tmp_path / "out/clip.mp4")
    assert drawn.rate == NTSC
    assert [frame.time for frame in drawn] == [stamp / NTSC for stamp in stamps]
    with av.open(tmp_path / "out/clip.mp4") as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def test_a_webm_with_no_duration_gives_every_frame(tmp_path, frames):
    clip = write_clip(tmp_path / "c.webm", frames, codec="libvpx", options={"live": "1"})
    with av.open(clip) as file:
        assert file.duration is None
    assert len(list(video_at(clip))) == len(frames)


@pytest.mark.parametrize(
    ("name", "options"), [("c.mp4", {"movflags": "+faststart"}), ("c.mkv", {})]
)
def test_a_clip_that_is_cut_short_is_not_a_success(tmp_path, frames, name, options):
    noisy = [np.roll(frames[i % 8], i, 1) for i in range(150)]
    clip = write_clip(tmp_path / name, noisy, options=options)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    *good, last = records(run("predict", STORED_ONNX, clip, code=1).stdout)
    assert 0 < len(good) < 150
    assert name in last["error"]


def test_a_file_that_is_no_video_is_named(tmp_path):
    (path := tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(FrcnnError, match=r"notes\.mp4"):
        video_at(path)


def test_real_clips_give_every_frame(material):
    for clip in material.glob("data/video/*.mp4"):
        with av.open(clip) as file:
            assert sum(1 for _ in video_at(clip)) == file.streams.video[0].frames


def test_tags_that_are_not_utf_8_are_no_obstacle(tmp_path):
    with av.open(path := tmp_path / "c.mkv", "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=64)
        container.metadata["title"] = stream.metadata["title"] = "cafe au lait"
        container.mux(stream.encode(av.VideoFrame(64, 64, "yuv420p")) + stream.encode(None))
    path.write_bytes(path.read_bytes().replace(b"cafe", "caf\xe9".encode("latin-1")))
    assert len(list(video_at(path))) == 1


def test_pixels_that_are_not_square_are_shown_as_a_player_would(tmp_path, frames):
    with av.open(path := tmp_path / "wide.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, width=80, height=120)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        squashed = av.VideoFrame.from_ndarray(np.ascontiguousarray(frames[0][:, ::2]))
        file.mux(stream.encode(squashed) + stream.encode(None))
    (frame,) = video_at(path)
    assert np.abs(frame.pixels.astype(int) - frames[0]).mean() < 12


@pytest.mark.parametrize("name", ["c.mp4", "c.mkv"])
def test_frames_after_a_damaged_packet_keep_their_numbers(tmp_path, frames, name):
    with av.open(path := tmp_path / name, "w") as file:
        stream = file.add_stream("libx264", 25, {"g": "10"}, width=160, height=120)
        for i in range(40):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(frames[0], 3 * i, 1))))
        file.mux(stream.encode(None))
    with av.open(path) as file:
        packet = list(file.demux())[15]
    data, start = bytearray(path.read_bytes()), packet.pos - 3 * name.endswith("mkv")
    data[start : start + packet.size] = bytes(packet.size)
    path.write_bytes(data)
    lines = records(run("predict", STORED_ONNX, path, code=1).stdout)
    good = [line for line in lines if "error" not in line]
    assert 25 < len(good) < 40
    assert [line["frame"] for line in good] == [round(25 * line["time"]) for line in good]
    assert good[-1]["frame"] == 39
    assert all("is damaged at frame" in line["error"] for line in lines if "error" in line)


def test_real_damaged_clips(material):
    for name, lost in {"damaged-packet.mp4": [7], "damaged-packet.mkv": [7, 8, 9]}.items():
        items = list(video_at(material / "cases" / name))
        assert [x for x in items if isinstance(x, Damage)] == [Damage(7, len(lost))]
        assert [x.index for x in items if isinstance(x, VideoFrame)] == sorted(
            {*range(30)} - {*lost}
        )
