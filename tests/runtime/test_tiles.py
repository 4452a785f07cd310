import io
import logging
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from frcnn import Detections, Detector, FrcnnError
from frcnn.core.boxes import box_iou
from frcnn.datasets.scenes import make_scene
from frcnn.media.images import Croppable, load_frame
from frcnn.runtime.model_files import read_model
from frcnn.runtime.tiles import Tiling, join_tiles
from tests.helpers import STORED_ONNX, assert_same, records, run, scene


def seen_through(window, boxes, labels):
    """What a faultless detector would report in one tile."""
    x1, y1, x2, y2 = window
    parts = boxes.clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
    shown = (parts[:, 2:] - parts[:, :2]).min(1) >= 3
    scores = np.full(shown.sum(), 0.9, np.float32)
    return Detections(parts[shown].astype(np.float32), scores, labels[shown], (0, 0), ("a", "b"))


def joined(boxes, labels, size, tiling):
    windows = tiling.windows(size)
    results = [seen_through(window, boxes, labels) for window in windows.reshape(-1, 4)]
    return join_tiles(windows, results, size)


@pytest.mark.parametrize("seed", range(40))
def test_tiles_have_one_shape_cover_the_image_and_overlap_enough(seed):
    rng = np.random.default_rng(seed)
    size, tile = tuple(rng.integers(1, 3000, 2)), tuple(rng.integers(32, 700, 2))
    tiling = Tiling.of(tile, int(rng.integers(1, min(tile) * 3 // 4)))
    windows = tiling.windows(size)
    assert (windows[..., 2:] - windows[..., :2] == np.minimum(size, tile)[::-1]).all()
    assert [*windows[0, 0, :2], *windows[-1, -1, 2:]] == [0, 0, size[1], size[0]]
    assert (windows[0, :-1, 2] - windows[0, 1:, 0] >= tiling.overlap).all()
    assert (windows[:-1, 0, 3] - windows[1:, 0, 1] >= tiling.overlap).all()


@pytest.mark.parametrize("seed", range(30))
def test_objects_of_any_size_are_reported_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    cell = int(rng.choice([40, 150, 450]))  # Under the overlap, over it, and over a tile.
    corners = cell * np.float32(list(np.ndindex(1350 // cell, 900 // cell)))
    inset = rng.uniform(0.02, 0.3, (len(corners), 4)) * cell
    boxes = np.hstack([corners + inset[:, :2], corners + cell - inset[:, 2:]])
    labels = rng.integers(1, 3, len(boxes))
    found = joined(boxes, labels, (900, 1350), Tiling.of(tuple(rng.integers(200, 300, 2))))
    iou = box_iou(boxes.astype(np.float32), found.boxes) * (labels[:, None] == found.labels)
    assert len(found) == len(boxes)
    assert iou.max(1).min() > 0.999


def test_objects_that_one_tile_tells_apart_stay_apart():
    boxes = np.float32([[165, 20, 195, 60], [169, 20, 196, 60]])
    assert len(joined(boxes, np.array([1, 1]), (200, 360), Tiling.of((200, 200)))) == 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tile_of_a_turned_photo_is_a_part_of_the_upright_one(orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(scene(size=(90, 120))).save(file := io.BytesIO(), "PNG", exif=exif)
    whole, upright = Croppable(file.getvalue(), 3), load_frame(file.getvalue())
    assert whole.size == upright.size
    np.testing.assert_array_equal(whole.crop(5, 20, 70, 60).pixels, upright.pixels[20:60, 5:70])


@pytest.fixture(scope="module")
def mosaic():
    scenes = {(x, y): make_scene(4 * x + y) for x, y in np.ndindex(4, 4)}
    picture = Image.new("RGB", (4 * 640, 4 * 480))
    for (x, y), one in scenes.items():
        picture.paste(one.image, (640 * x, 480 * y))
    boxes = [one.boxes + np.float32([640 * x, 480 * y] * 2) for (x, y), one in scenes.items()]
    return picture, np.concatenate(boxes)


def test_tiles_find_what_shrinking_loses(detector, mosaic, tmp_path):
    picture, boxes = mosaic
    whole, tiled = (detector.predict(picture, 0.5, tile=tile) for tile in (None, (480, 640)))
    assert (box_iou(boxes, whole.boxes).max(1, initial=0) > 0.5).mean() < 0.6
    assert (box_iou(boxes, tiled.boxes).max(1) > 0.5).mean() > 0.95
    assert len(tiled) < 1.1 * len(boxes)

    picture.save(path := tmp_path / "large.png", compress_level=1)
    words = path, "--tile", "480x640", "--conf", 0.5
    (line,) = records(run("predict", STORED_ONNX, *words).stdout)
    np.testing.assert_allclose([x["box"] for x in line["detections"]], tiled.boxes, atol=0.02)


def test_an_image_that_fits_one_tile_is_run_as_it_is(detector):
    with Detector(STORED_ONNX, "cpu", tile=(500, 700)) as tiled:
        first, error = tiled.stream([scene(), b"broken"], return_errors=True)
    assert_same(first, detector.predict(scene()), 1e-5)
    assert isinstance(error, FrcnnError)


@pytest.mark.parametrize(
    "options", [{"tile": 640}, {"tile": (8, 8)}, {"overlap": 5}, {"tile": (64, 64), "overlap": 64}]
)
def test_impossible_tiles_are_refused(detector, options):
    with pytest.raises(FrcnnError, match=r"tile|overlap"):
        detector.predict(scene(), **options)


def test_a_picture_far_larger_than_the_training_images_is_remarked_on_once(mosaic, caplog):
    model = read_model(STORED_ONNX)
    model = replace(model, spec=replace(model.spec, trained_on=(480, 640)))
    with Detector(model, "cpu") as detector, caplog.at_level(logging.WARNING):
        detector.predict(scene(size=(720, 1280)))
        detector.predict(mosaic[0].crop((0, 0, 2000, 1000)), tile=(1000, 2000))
        assert not caplog.messages
        detector.predict_batch([mosaic[0]] * 2)
    assert ["--tile 480x640" in message for message in caplog.messages] == [True]
