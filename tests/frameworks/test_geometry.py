"""The frameworks' resizes and RoIAlign, against the libraries that they get them from."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import roi_align

from frcnn.core.spec import Transform
from frcnn.export.passes.standalone import make_standalone
from frcnn.media.images import load_frame
from frcnn.models.anchors import measure
from frcnn.models.roi_align import Pooling, RoIAlign, Room
from frcnn.runtime.backends.cpu.onnx_runtime import cpu_runner
from frcnn.runtime.byte_resizes import resize_bytes
from frcnn.runtime.graphs.editing import keep_outputs
from frcnn.runtime.preprocess import preprocess
from tests.export.test_standalone import stored_with

RULES = {"pillow": "nearest, in two steps", "opencv": "nearest"}


def test_opencvs_resize_is_reproduced_to_the_bit():
    cv2, rng = pytest.importorskip("cv2"), np.random.default_rng(0)
    for i in range(100):
        old = rng.integers(1, 300, 2)
        new = tuple((rng.integers(1, 300, 2) if i % 5 else np.maximum(old // 2, 1)).tolist())
        pixels = rng.integers(256, size=(*old, 3), dtype=np.uint8)
        np.testing.assert_array_equal(
            resize_bytes(pixels, new, "opencv"), cv2.resize(pixels, new[::-1])
        )


def test_a_fourth_band_is_not_taken_for_alpha():
    pixels = np.random.default_rng(0).integers(256, size=(40, 50, 4), dtype=np.uint8)
    expected = Image.fromarray(pixels[..., :3]).resize((31, 17), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resize_bytes(pixels, (17, 31), "pillow")[..., :3], expected)


def test_sizes_round_as_each_framework_does():
    """The two disagree on some pictures that are just twice as wide as tall."""
    usual = {"min_size": 800, "max_size": 1333, "fixed_size": None, "size_divisible": 32}
    two_steps, one = (Transform(**usual, mean=(0,), std=(1,), rounding=x) for x in RULES.values())
    assert two_steps.resized((640, 480)) == one.resized((640, 480)) == (1067, 800)
    assert (two_steps.resized((78, 156)), one.resized((78, 156))) == ((666, 1333), (667, 1333))


@pytest.mark.parametrize("target", ["gpu", "cpu"])
@pytest.mark.parametrize("kind", RULES)
def test_a_standalone_file_resizes_bytes_all_but_exactly(kind, target):
    graph = make_standalone(stored_with(target, filter=kind, rounding=RULES[kind]))
    first_layer = next(node for node in graph.proto.graph.node if node.op_type == "Conv")
    graph.proto.graph.output.add(name=first_layer.input[0])
    keep_outputs(graph.proto, first_layer.input[:1])
    front, rng = cpu_runner(graph.proto.SerializeToString()), np.random.default_rng(0)
    transform, steps = graph.spec.transform, []
    for size in [(480, 640), (1080, 1920), (256, 300), *rng.integers(3, 900, (20, 2))]:
        pixels = rng.integers(256, size=(1, *size, 3), dtype=np.uint8)
        (found,) = front({"image": pixels}).values()
        gaps = np.abs(found[0] - preprocess(load_frame(pixels[0]), transform))
        steps.append((gaps * 255 * np.array(transform.std)[:, None, None]).round().ravel())
    steps = np.concatenate(steps)
    assert steps.max() <= 1
    assert steps.mean() < 1e-5


@pytest.mark.parametrize("fixed", [False, True], ids=["any shapes", "fixed shapes"])
@pytest.mark.parametrize(("aligned", "ratio"), [(True, 0), (False, 0), (True, 2)])
@pytest.mark.parametrize("seed", range(4))
def test_roi_align_is_torchvisions_for_boxes_of_every_shape(seed, aligned, ratio, fixed):
    rng, scales = np.random.default_rng(seed), (1 / 4, 1 / 8, 1 / 16, 1 / 32)
    size, bins = (800, 1333)[:: (-1) ** seed], (7, 7) if seed < 2 else (14, 5)
    maps = [torch.randn(2, 3, *(int(-(-x // 32) * 32 * scale) for x in size)) for scale in scales]
    sides = np.exp(rng.uniform(-2, 7.5, (300, 2)))
    sides[:5] = [(0, 0), (0, 500), (9000, 9), (9, 9000), (9000, 9000)]
    centres = rng.uniform(0, size[::-1], (300, 2))
    boxes = np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, size[::-1] * 2)
    boxes, image = torch.from_numpy(boxes).float(), torch.arange(300) // 150
    rule = {"output_size": bins, "sampling_ratio": ratio, "aligned": aligned}
    pool = RoIAlign(
        Pooling(maps=(0, 1, 2, 3), scales=scales, canonical_scale=224, canonical_level=4, **rule)
    )
    if fixed and not ratio:
        pool.has_fixed_lists, pool.room = True, Room(150, 40)
        assert 0 < pool.count_thin(measure(maps), boxes, image).max() <= 40
    found = pool(maps, measure(maps), boxes, image).permute(0, 3, 1, 2)
    rois = torch.cat([image[:, None], boxes], 1)
    each = torch.stack(
        [roi_align(x, rois, spatial_scale=s, **rule) for x, s in zip(maps, scales, strict=True)]
    )
    torch.testing.assert_close(
        found, each[pool.levels(boxes), torch.arange(300)], atol=3e-4, rtol=0
    )
