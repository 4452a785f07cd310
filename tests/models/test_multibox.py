import pytest
import torch

from frcnn.models.multibox import box_iou, multibox_detection, multibox_prior, multibox_target
from tests.models.test_geometry import boxes_of

LABELS = torch.tensor([[0, 0.10, 0.08, 0.52, 0.92], [1, 0.55, 0.20, 0.90, 0.88]])


def close(found, expected, tolerance):
    torch.testing.assert_close(found, torch.tensor(expected), atol=tolerance, rtol=0)


def test_priors():
    anchors = multibox_prior(torch.empty(1, 3, 561, 728), (0.75, 0.5, 0.25), (1, 2, 0.5))
    assert anchors.shape == (1, 2042040, 4)
    close(anchors.view(561, 728, 5, 4)[250, 250, 0], [0.06, 0.07, 0.63, 0.82], 0.0051)
    small = multibox_prior(torch.empty(1, 1, 1, 2), (0.5, 1), (4, 1))[0, :3]
    close(small, [[0, 0.375, 0.5, 0.625], [-0.25, 0.25, 0.75, 0.75], [0.125, 0.25, 0.375, 0.75]], 0)


def test_targets():
    anchors = [[0, 0.1, 0.2, 0.3], [0.15, 0.2, 0.4, 0.4], [0.63, 0.05, 0.88, 0.98]]
    anchors += [[0.66, 0.45, 0.8, 0.8], [0.57, 0.3, 0.92, 0.9]]
    labels = torch.stack([LABELS, torch.full((2, 5), -1.0)])
    offsets, mask, classes = multibox_target(torch.tensor([anchors]), labels)
    assert classes.tolist() == [[0, 1, 2, 0, 2], [0] * 5]
    assert torch.equal(mask, (classes > 0).repeat_interleave(4, 1).float())
    expected = [
        [0] * 4,
        [1.4, 10, 2.59, 7.18],
        [-1.2, 0.269, 1.68, -1.57],
        [0] * 4,
        [-0.571, -1, 0, 0.626],
    ]
    close(offsets[0].view(5, 4), expected, 0.0051)
    assert not offsets[1].any()


@pytest.mark.parametrize("seed", range(10))
def test_batched_targets_follow_the_greedy_rule(seed):
    anchors, boxes = boxes_of(seed, 12) / 300, boxes_of(seed + 50, 15).view(3, 5, 4) / 300
    labels = torch.cat([torch.arange(5.0).expand(3, 5)[..., None], boxes], -1)
    for image, classes in zip(boxes, multibox_target(anchors[None], labels)[2], strict=True):
        overlaps = box_iou(image, anchors)
        expected = torch.where(overlaps.amax(0) >= 0.5, overlaps.argmax(0) + 1, 0)
        for _ in image:
            row, column = divmod(int(overlaps.argmax()), 12)
            expected[column] = row + 1
            overlaps[row] = overlaps[:, column] = -1
        assert torch.equal(classes, expected)


def test_detections():
    anchors = [
        [0.1, 0.08, 0.52, 0.92],
        [0.08, 0.2, 0.56, 0.95],
        [0.15, 0.3, 0.62, 0.91],
        [0.55, 0.2, 0.9, 0.88],
    ]
    probabilities = torch.tensor([[[0] * 4, [0.9, 0.8, 0.7, 0.1], [0.1, 0.2, 0.3, 0.9]]])
    both = torch.cat([probabilities, probabilities / 100])
    rows = multibox_detection(both, torch.zeros(2, 16), torch.tensor([anchors]))
    expected = [
        [0, 0.9, *anchors[0]],
        [1, 0.9, *anchors[3]],
        [-1, 0.8, *anchors[1]],
        [-1, 0.7, *anchors[2]],
    ]
    close(rows[0], expected, 1e-6)
    close(rows[1, :, :2], [[-1, 0.991], [-1, 0.991], [-1, 0.992], [-1, 0.993]], 1e-6)
