import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from frcnn import Detections, FrcnnError
from frcnn.media.drawing import draw
from frcnn.media.images import Page, load_frame, read_header
from frcnn.media.inputs import find_images
from tests.helpers import STORED_ONNX, assert_same, records, run, scene

T = Image.Transpose
STORED_AS = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}


def rgb(image):
    return np.asarray(load_frame(image).to_pil())


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_exif_orientation_gives_the_upright_result(detector, tmp_path, orientation, suffix):
    upright, exif = scene(0, (240, 320)), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"turned{suffix}"
    Image.fromarray(upright).transpose(STORED_AS[orientation]).save(path, exif=exif)
    expected = detector.predict(upright)
    assert read_header(path)[0] == (240, 320)
    for image in (path, Image.open(path)):
        assert_same(detector.predict(image), expected)
    assert draw(path, expected).tobytes() == draw(upright, expected).tobytes()


def test_grey_16_bit_palette_alpha_and_cmyk_give_the_plain_images_pixels(tmp_path):
    colour = Image.fromarray(scene(0, (64, 96))).quantize(64)
    grey = colour.convert("L")
    cases = {
        "palette.png": (colour, colour),
        "alpha.png": (colour.convert("RGBA"), colour),
        "cmyk.tiff": (colour.convert("CMYK"), colour),
        "grey.png": (grey, grey),
        "grey-alpha.png": (grey.convert("LA"), grey),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey),
    }
    for name, (image, plain) in cases.items():
        image.save(tmp_path / name)
        np.testing.assert_array_equal(rgb(tmp_path / name), plain.convert("RGB"), err_msg=name)


def test_real_files_of_every_format_are_read(material, detector):
    pytest.importorskip("pillow_heif")
    files = [f for f in (material / "data/formats").rglob("*.*") if "LICENSE" not in f.name]
    assert sorted(files) == sorted(find_images(material / "data/formats"))
    for file in files:
        assert detector.predict(Page(file, 0)).image_size == read_header(Page(file, 0))[0], file
    upright, *turned = (rgb(file) for file in sorted(material.glob("data/formats/exif/*.jpg")))
    for pixels in turned:
        assert np.abs(pixels.astype(int) - upright).mean() < 5


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((48, 64, 3), np.float32),
        np.zeros((3, 48, 64), np.uint8),
        np.zeros((1, 48, 64, 3), np.uint8),
        np.zeros((0, 64, 3), np.uint8),
        [[1, 2]],
        None,
    ],
)
def test_a_wrong_array_is_told_what_was_expected(array):
    with pytest.raises(FrcnnError, match="Expected"):
        load_frame(array)


def test_broken_files_are_named(tmp_path):
    Image.fromarray(scene()).save(whole := io.BytesIO(), "JPEG")
    eps = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n"
    cases = {
        b"": "is empty",
        b"text": "format",
        whole.getvalue()[:9000]: "truncated",
        eps: "format",
    }
    for data, message in cases.items():
        (path := tmp_path / "bad.jpg").write_bytes(data)
        with pytest.raises(FrcnnError, match=rf"bad\.jpg.*{message}"):
            load_frame(path)


def test_too_many_pixels_are_refused_from_the_header():
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(FrcnnError, match="exceeds limit"):
        load_frame(bytes(data))
    with pytest.raises(FrcnnError, match="178,956,970 pixels"):
        load_frame(np.broadcast_to(np.uint8(0), (50_000, 50_000, 3)))


def test_folders_are_walked_in_order_past_junk_and_loops(tmp_path):
    names = ["b.JPG", "a/c.png", "._b.JPG", "Thumbs.db", ".hidden/d.jpg", "__MACOSX/e.jpg", "n.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]


@pytest.mark.parametrize("side", [120, 3000])
def test_labels_grow_with_the_image(side):
    box = np.float32([[0.2, 0.5, 0.8, 0.9]]) * side
    found = Detections(box, np.float32([0.9]), np.int64([1]), (side, side), ("Гайка",))
    picture = np.asarray(draw(np.zeros((side, side, 3), np.uint8), found))
    label_height = picture[: side // 2].any((1, 2)).sum()
    assert max(10, side / 60) <= label_height <= side / 5


@pytest.mark.parametrize("name", ["pages.tif", "pages.gif", "pages.png"])
def test_every_page_gets_a_result_and_predict_says_that_there_are_several(tmp_path, detector, name):
    first, *rest = pages = [Image.fromarray(scene(i, (120, 160))).quantize() for i in range(3)]
    first.convert("RGB").save(
        path := tmp_path / name, save_all=True, append_images=[x.convert("RGB") for x in rest]
    )
    lines = records(run("predict", STORED_ONNX, path, "--draw", tmp_path / "out").stdout)
    assert [line["frame"] for line in lines] == [0, 1, 2]
    for line, page in zip(lines, pages, strict=True):
        scores = [found["score"] for found in line["detections"]]
        assert scores == pytest.approx(detector.predict(page).scores, abs=1e-5)
    assert len(list((tmp_path / "out").iterdir())) == 3
    with pytest.raises(FrcnnError, match="has 3 pages"):
        detector.predict(path)


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_tiffs_as_mapping_tools_write_them(tmp_path, photometric, planes, depth):
    plain = scene(0, (64, 96))
    stored = plain.astype(depth) * (np.iinfo(depth).max // 255)
    layout = {
        "photometric": photometric,
        "planarconfig": planes,
        "tile": (32, 32),
        "compression": "zlib",
    }
    with tifffile.TiffWriter(path := tmp_path / "map.tif", bigtiff=True) as file:
        for pixels, is_overview in ((stored, 0), (stored[::2, ::2], 1)):
            pixels = pixels.transpose(2, 0, 1) if planes == "separate" else pixels
            file.write(pixels, subfiletype=is_overview, **layout)
    np.testing.assert_array_equal(rgb(path), plain)
    assert read_header(path)[0] == (64, 96)


def test_a_tiff_of_many_bands_is_refused_for_that(tmp_path):
    bands = np.zeros((8, 8, 6), np.uint16)
    tifffile.imwrite(
        path := tmp_path / "m.tif", bands, photometric="minisblack", planarconfig="contig"
    )
    with pytest.raises(FrcnnError, match="6 bands"):
        load_frame(path)
