"""Pasting masks and finding keypoints, against torchvision's and pycocotools' own functions."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image

from frcnn.core.keypoints import find_keypoints
from frcnn.core.masks import Masks, checked_run_lengths, difference

SEEDS = range(6)


def awkward(rng, size, count=30):
    """Boxes that are tiny, thin, on an edge, or the whole image."""
    corners = rng.uniform(-0.2, 1.2, (count, 2, 2)).clip(0, 1) * size[::-1]
    corners[:4, 1] = (corners[:4, 0] + rng.uniform(0.01, 2, (4, 2))).clip(0, size[::-1])
    corners[4] = (0, 0), size[::-1]
    return np.sort(corners, 1).reshape(-1, 4).astype(np.float32)


def blobs(rng, *shape):
    coarse = torch.from_numpy(rng.normal(0, 4, (*shape[:2], 5, 5))).float()
    smooth = torch.nn.functional.interpolate(coarse, shape[2:], mode="bilinear")
    return smooth + torch.from_numpy(rng.normal(0, 0.5, shape)).float()


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_are_torchvisions_and_their_run_lengths_cocos(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(5, 300, 2).tolist())
    boxes, maps = awkward(rng, size), blobs(rng, 30, 1, 28, 28).sigmoid()
    maps[4:6], maps[6] = 1, 0
    expected = paste_masks_in_image(maps, torch.from_numpy(boxes), size)[:, 0].numpy()
    masks = Masks.from_maps(maps[:, 0].numpy(), boxes, size, "resized")
    found, is_clear = np.array(masks), np.abs(expected - 0.5) > 1e-4
    np.testing.assert_array_equal(found[is_clear], expected[is_clear] > 0.5)
    for i, mask in enumerate(masks):
        np.testing.assert_array_equal(mask, found[i])
        counts = coco.encode(np.asfortranarray(mask))["counts"].decode()
        assert masks.run_lengths(i) == {"size": list(size), "counts": counts}
        assert checked_run_lengths(masks.run_lengths(i)) == masks.run_lengths(i)
    decoded = Masks.from_run_lengths(map(masks.run_lengths, range(30)), size)
    np.testing.assert_array_equal(decoded[::-1], found[::-1])
    a, b = found[[4, 7]]
    assert difference(masks.patch(4), masks.patch(7)) == (a ^ b).sum() / (a | b).sum()


def test_run_lengths_that_overrun_their_size_are_refused():
    for counts in ([3, 4], [7, -1], "7", "oooooooooooooooo"):
        with pytest.raises(ValueError, match="do not fill"):
            checked_run_lengths({"size": [2, 3], "counts": counts})


@pytest.mark.parametrize("seed", SEEDS)
def test_keypoints_are_torchvisions(seed):
    rng = np.random.default_rng(seed)
    boxes, maps = awkward(rng, (300, 400), 12), blobs(rng, 12, 5, 56, 56)
    points, scores = heatmaps_to_keypoints(maps, torch.from_numpy(boxes))
    found = find_keypoints(maps.numpy(), boxes)
    np.testing.assert_allclose(found[..., :2], points[..., :2], atol=1e-3)
    np.testing.assert_allclose(found[..., 2], scores, atol=1e-3)
