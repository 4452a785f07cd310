import dataclasses
import io
import itertools
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from frcnn import Detector, FrcnnError
from frcnn.runtime.backends.cuda.driver import gpu_names
from frcnn.runtime.model_files import read_model
from tests.helpers import STORED, STORED_ONNX, assert_same, scene

SIZES = [(480, 640), (333, 500), (500, 333), (480, 640), (1080, 1920), (360, 480)]


@pytest.fixture(scope="module")
def images():
    return [scene(seed, size) for seed, size in enumerate(SIZES)]


def test_every_form_of_an_image_gives_the_same_result(detector, tmp_path):
    pixels = scene()
    Image.fromarray(pixels).save(path := tmp_path / "a b, 画.png")
    expected = detector.predict(pixels)
    assert len(expected) > 0
    assert (expected.boxes.dtype, expected.image_size) == (np.float32, (480, 640))
    with_alpha = np.dstack([pixels, pixels[..., 0]])
    forms = [path, str(path), path.read_bytes(), Image.open(path), np.asfortranarray(pixels)]
    for form in [*forms, with_alpha]:
        assert_same(detector.predict(form), expected)
    assert_same(detector.predict(pixels[..., ::-1].copy(), bgr=True), expected)
    assert_same(detector.predict(path, bgr=True), expected)


def test_detections_can_be_counted_and_selected(detector):
    found = detector.predict(scene(1))
    assert set(found.names) <= {"washer", "nut", "bolt"}
    assert len(found[found.labels == 1]) == found.names.count("washer")
    assert found[0].boxes.shape == (1, 4)
    assert_same(detector.predict(scene(1), conf=0.9), found[found.scores >= 0.9])


@pytest.mark.parametrize("conf", [0.01, 1.5, float("nan")])
def test_a_conf_that_the_export_cannot_honour_is_refused(detector, conf):
    with pytest.raises(FrcnnError, match=r"from 0\.05 to 1"):
        detector.predict(scene(), conf)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_list_of_mixed_sizes_gives_each_image_its_own_result(images, detector, count, max_batch):
    results = Detector(STORED_ONNX, "cpu", max_batch=max_batch).predict_batch(images[:count])
    assert len(results) == count
    for image, found in zip(images, results, strict=False):
        assert_same(found, detector.predict(image), 1e-4)


def test_a_stream_batches_images_of_one_padded_size(images):
    detector, shapes = Detector(STORED_ONNX, "cpu", max_batch=3), []
    run = detector.backend.runner

    def slow(inputs):
        shapes.append(inputs["images"].shape)
        time.sleep(0.1)  # So that images pile up.
        return run(inputs)

    detector.backend.runner = slow
    sizes = [found.image_size for found in detector.stream(images * 3)]
    assert sizes == SIZES * 3
    assert sum(shape[0] for shape in shapes) == 18
    assert 1 < max(shape[0] for shape in shapes) <= 3


def test_a_blank_image_among_photos_has_no_boxes(detector):
    before, blank, after = detector.predict_batch(
        [scene(), np.zeros((480, 640, 3), "uint8"), scene()]
    )
    assert (blank.boxes.shape, blank.names) == ((0, 4), [])
    assert_same(before, after)


def test_a_stream_reads_only_a_little_ahead_and_stops_with_its_reader(detector):
    pixels, read = scene(0, (120, 160)), itertools.count()
    stream = detector.stream(pixels for _ in read)
    for _ in range(10):
        next(stream)
    stream.close()
    assert next(read) < 30


def test_a_stream_yields_a_result_without_waiting_for_the_next_frame(detector):
    seen = threading.Event()

    def camera():
        yield scene()
        assert seen.wait(60)

    for _ in detector.stream(camera()):
        seen.set()


def test_a_stream_may_reuse_one_buffer(detector):
    def camera():
        buffer = scene()
        for seed in range(6):
            buffer[:] = scene(seed)
            yield buffer

    for seed, found in enumerate(detector.stream(camera())):
        assert_same(found, detector.predict(scene(seed)))


def test_a_bad_frame_fails_in_its_turn(detector):
    frames = [scene(), b"not an image", np.zeros(3), scene()]
    results = list(detector.stream(frames, return_errors=True))
    assert [isinstance(result, FrcnnError) for result in results] == [False, True, True, False]
    stream = detector.stream(frames)
    assert len(next(stream)) > 0
    with pytest.raises(FrcnnError, match="known image format"):
        next(stream)


def test_an_error_in_the_source_comes_after_its_frames(detector):
    def camera():
        yield scene()
        raise KeyError("unplugged")

    stream = detector.stream(camera())
    next(stream)
    with pytest.raises(KeyError):
        next(stream)


@pytest.mark.parametrize("single", ["photo.jpg", b"bytes", scene()], ids=["path", "bytes", "array"])
def test_one_image_is_not_a_batch(detector, single):
    with pytest.raises(FrcnnError, match="use predict"):
        detector.predict_batch(single)


def test_eight_threads_get_the_serial_results(detector, images):
    serial = [detector.predict(image) for image in images]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(detector.predict, images * 6))
    for found, expected in zip(results, itertools.cycle(serial)):
        assert_same(found, expected)


def test_odd_sizes_run_or_are_named_and_leave_no_trace(detector):
    fresh = Detector(STORED_ONNX, "cpu")
    for size in [(30, 2000), (1, 1)]:
        assert fresh.predict(scene(0, size)).image_size == size
    with pytest.raises(FrcnnError, match="2x4000"):
        fresh.predict(scene(0, (2, 4000)))
    assert_same(fresh.predict(scene()), detector.predict(scene()))


def test_a_model_fixed_to_a_camera_names_both_sizes():
    model = read_model(STORED_ONNX)
    model = dataclasses.replace(model, spec=dataclasses.replace(model.spec, image_size=(480, 640)))
    detector = Detector(model, "cpu")
    assert len(detector.predict(scene(0, (240, 320)))) > 0
    with pytest.raises(FrcnnError, match=r"480x640.*1080x1920"):
        detector.predict(scene(0, (1080, 1920)))


@pytest.mark.skipif(bool(gpu_names()), reason="there is a GPU")
def test_a_gpu_that_cannot_be_used_is_an_error():
    with pytest.raises(FrcnnError, match=r"NVIDIA|cuda-bindings"):
        Detector(STORED_ONNX, "cuda")
    assert Detector(STORED_ONNX).backend.device == "cpu"


def test_bad_settings_and_a_closed_detector_are_errors():
    with pytest.raises(FrcnnError, match="auto, cpu, cuda"):
        Detector(STORED_ONNX, "tpu")
    with pytest.raises(FrcnnError, match="1 to 64"):
        Detector(STORED_ONNX, max_batch=1000)
    with Detector(STORED_ONNX, "cpu") as detector:
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        detector.predict(file.getvalue())
    with pytest.raises(FrcnnError, match="closed"):
        detector.predict(scene())


def test_detections_can_be_selected_by_name_and_not_by_a_bare_bool(detector):
    found = detector.predict(scene(1))
    name = found.names[0]
    assert found[found.names == name].names == [name] * found.names.count(name)
    assert 0 < len(found[found.names != name]) == len(found) - found.names.count(name)
    assert json.loads(json.dumps(found.names)) == found.names
    with pytest.raises(FrcnnError, match="bare False"):
        found[found.names == ["nut"]]


def test_arguments_of_the_wrong_type_or_size_are_errors(detector):
    for conf in ("0.5", [0.5], 10**400):
        with pytest.raises(FrcnnError, match="conf must be"):
            detector.predict(scene(), conf)
    for options in ({"threads": 10**30}, {"max_batch": 10**30}, {"max_batch": "2"}):
        with pytest.raises(FrcnnError, match="must be"):
            Detector(STORED_ONNX, **options)


def test_a_forked_child_can_close_a_detector_and_exit():
    code = f"""
import os, signal, sys
from frcnn import Detector
detector = Detector({str(STORED_ONNX)!r}, "cpu", threads=2)
detector.predict({str(STORED / "belt.png")!r})
if not os.fork():
    signal.alarm(60)
    detector.close()
    del detector
    sys.exit()
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
