"""Our geometry against torchvision's, on worked cases and on seeded random ones."""

import numpy as np
import pytest
import torch
from torchvision import ops
from torchvision.models.detection import _utils
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes

from frcnn.core import boxes as host
from frcnn.core.spec import Selection, Transform
from frcnn.media.images import load_frame
from frcnn.models.anchors import Anchors, measure
from frcnn.models.boxes import BoxCoder, box_iou, clip_boxes
from frcnn.models.final_nms import ExactFinalNms
from frcnn.models.nms import FixedRoundsNms, GreedyNms, best_kept
from frcnn.models.ranking import PADDING, ParallelRanking, Ranking
from frcnn.models.roi_align import Pooling, RoIAlign
from frcnn.runtime.preprocess import preprocess
from frcnn.sources.reference import to_tensor
from tests.helpers import chain, random_boxes

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SEEDS = range(20)


def boxes_of(seed, count, side=200):
    return torch.from_numpy(random_boxes(np.random.default_rng(seed), count, side))


def transforms(short, long):
    ours = Transform(
        min_size=short, max_size=long, fixed_size=None, size_divisible=32, mean=MEAN, std=STD
    )
    return ours, GeneralizedRCNNTransform(short, long, MEAN, STD).eval()


def test_resized_sizes_equal_torchvisions_for_2000_sizes():
    ours, theirs = transforms(800, 1333)
    short_sides = set()
    for size in np.random.default_rng(0).integers(16, 5000, (2000, 2)).tolist():
        expected = theirs.resize(torch.empty(3, *size, device="meta"))[0].shape[1:]
        assert ours.resized(tuple(size)) == expected
        short_sides.add(min(expected))
    assert 799 in short_sides


@pytest.mark.parametrize("seed", SEEDS)
def test_preprocessing_and_rescaling_equal_torchvisions(seed):
    rng, (ours, theirs) = np.random.default_rng(seed), transforms(160, 267)
    frame = load_frame(rng.integers(256, size=(*rng.integers(20, 900, 2), 3), dtype=np.uint8))
    expected = theirs([to_tensor(frame)])[0]
    # One unit in the last place of a coordinate, times the steepest step of pure noise.
    np.testing.assert_allclose(preprocess(frame, ours), expected.tensors[0], atol=5e-4)
    boxes, resized = boxes_of(seed, 9), ours.resized(frame.size)
    wanted = resize_boxes(boxes, expected.image_sizes[0], frame.size)
    np.testing.assert_array_equal(host.rescale(boxes.numpy(), resized, frame.size), wanted)
    clipped = clip_boxes(boxes[None, None] - 20, torch.tensor([resized]))[0, 0]
    assert torch.equal(clipped, ops.clip_boxes_to_image(boxes - 20, resized))


def test_anchors_on_a_tiny_grid():
    anchors = Anchors(torch.tensor([[[-4.0, -2, 4, 2]]]))
    found = anchors.everywhere(torch.tensor([[2, 2]]).int(), torch.tensor([[20, 33]]).int())
    assert found.tolist() == [[-4, -2, 4, 2], [12, -2, 20, 2], [-4, 8, 4, 12], [12, 8, 20, 12]]


@pytest.mark.parametrize("padded", [(800, 1344), (608, 928), (32, 96)])
def test_anchors_equal_torchvisions_exactly(padded):
    theirs = AnchorGenerator(((32, 40), (64, 80), (128, 160), (256, 320), (512, 640)), (0.1, 1, 3))
    maps = [torch.empty(1, 1, *(-(-side // 2**i) for side in padded)) for i in range(2, 7)]
    images = torch.empty(1, 3, *padded)
    ours = Anchors(torch.stack(theirs.cell_anchors)).everywhere(measure(maps), measure([images]))
    assert torch.equal(ours, theirs(ImageList(images, [padded]), maps)[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_iou_and_coding_equal_torchvisions(seed):
    a, b = boxes_of(seed, 50), boxes_of(seed + 100, 50)
    assert torch.equal(box_iou(a, b), ops.box_iou(a, b))
    np.testing.assert_array_equal(host.box_iou(a.numpy(), b.numpy()), ops.box_iou(a, b))
    ours, theirs = BoxCoder((10, 10, 5, 5)), _utils.BoxCoder((10, 10, 5, 5))
    torch.testing.assert_close(ours.encode(a, b), theirs.encode_single(a, b))
    deltas = 15 * torch.randn(50, 4, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(ours.decode(deltas, b), theirs.decode_single(deltas, b))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_nms_keeps_torchvisions_boxes(seed):
    rng = np.random.default_rng(seed)
    boxes, labels = boxes_of(seed, 300, 60).round(), torch.from_numpy(rng.integers(1, 4, 300))
    valid, scores = torch.from_numpy(rng.random(300) < 0.9), torch.linspace(1, 0, 300)
    index = valid.nonzero()[:, 0]
    expected = index[ops.batched_nms(boxes[index], scores[index], labels[index], 0.5)].tolist()
    keep, changed = FixedRoundsNms(0.5, 40)(boxes[None], valid[None], labels[None])
    assert keep[0].nonzero()[:, 0].tolist() == expected
    assert not changed.any()
    each = valid & (labels == torch.arange(1, 4)[:, None])
    assert GreedyNms(0.5)(boxes.expand(3, -1, -1), each)[0].any(0).equal(keep[0])
    grouped = torch.where(each, scores, -1)
    exact = ExactFinalNms(Selection(score_threshold=0, nms_threshold=0.5, top_n=50))
    chosen = exact(boxes[None, :, None].expand(-1, -1, 3, -1), grouped.T[None])
    assert chosen.scores[0].equal(scores[expected[:50]])
    assert chosen.labels[0].tolist() == labels[expected[:50]].tolist()
    kept = host.greedy_nms(boxes.expand(3, -1, -1).numpy(), grouped.numpy(), 0.5, 50)
    assert (kept % 300).tolist() == expected[:50]


@pytest.mark.parametrize("seed", SEEDS)
def test_too_few_rounds_are_either_right_or_reported(seed):
    boxes, scores = boxes_of(seed, 200, 40), torch.linspace(1, 0.1, 200)
    expected = ops.nms(boxes, scores, 0.5)
    for rounds in range(1, 6):
        keep, changed = FixedRoundsNms(0.5, rounds)(boxes[None], torch.ones(1, 200, dtype=bool))
        for count in (3, 20, 200):
            best, index, unsettled = best_kept(Ranking(), scores[None], keep, changed, count)
            assert unsettled or index[best >= 0].tolist() == expected[:count].tolist()


def test_a_long_chain_is_reported_unless_only_its_start_is_wanted():
    keep, changed = FixedRoundsNms(0.5, 16)(
        torch.from_numpy(chain(100))[None], torch.ones(1, 100) > 0
    )
    scores = torch.linspace(1, 0.1, 100)[None]
    assert best_kept(Ranking(), scores, keep, changed, 50)[2]
    assert not best_kept(Ranking(), scores, keep, changed, 4)[2]


def test_large_boxes_do_not_overflow_when_nms_is_in_half():
    nms = FixedRoundsNms(0.5, 4)
    nms.dtype = torch.float16
    boxes = torch.tensor([[[0.0, 0, 1000, 800], [5, 5, 1000, 800]]])
    assert nms(boxes, torch.ones(1, 2) > 0)[0].tolist() == [[True, False]]


@pytest.fixture
def ties_in_reverse(monkeypatch):
    def topk(values, count):
        best, places = values.flip(-1).sort(descending=True, stable=True)
        places = values.shape[-1] - 1 - places
        return torch.return_types.topk((best[..., :count], places[..., :count]))

    monkeypatch.setattr(torch.Tensor, "topk", topk)


def hard_scores(seed, length):
    """Saturated, in halves, next to each other, tiny or huge."""
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(2, length, generator=generator)
    return [
        (normal * 30).sigmoid(),
        normal.half().float(),
        1 - (normal.abs() * 50).round() * 2.0**-24,
        (normal * 5 - 50).half().float().exp(),
        (normal * 5000).half().float(),
        normal * 1e-9 + 1e-7,
        normal / 100 + 5000,
    ][seed % 7]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("length", "count"), [(300, 300), (90_001, 1024), (300_000, 3840)])
def test_ranking_for_a_gpu_is_a_stable_sort_whatever_topk_does_with_ties(
    ties_in_reverse, seed, length, count
):
    scores = hard_scores(seed, length)
    values, places = scores.sort(descending=True, stable=True)
    torch.testing.assert_close(
        ParallelRanking()(scores, count), (values[:, :count], places[:, :count]), rtol=0, atol=0
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("longest_list", [0, 40_000, 10**6])
def test_lists_of_any_length_are_ranked_together(ties_in_reverse, seed, longest_list):
    lists = [hard_scores(seed, length) for length in (9_999, 40_001, 7)]
    values, places = ParallelRanking(longest_list).each(lists, 100)
    expected_values, expected_places = Ranking().each(lists, 100)
    assert torch.equal(values, expected_values)
    assert torch.equal(places[values > PADDING], expected_places[values > PADDING])


def pool_both_ways(maps, boxes, size, output_size=(7, 7), sampling_ratio=2):
    theirs = ops.MultiScaleRoIAlign(list(map(str, range(len(maps)))), output_size, sampling_ratio)
    expected = theirs({str(i): x for i, x in enumerate(maps)}, list(boxes), [size] * len(boxes))
    pooling = Pooling(
        maps=tuple(range(len(maps))),
        scales=tuple(theirs.scales),
        output_size=output_size,
        sampling_ratio=sampling_ratio,
        canonical_scale=224,
        canonical_level=4,
    )
    image = torch.arange(len(boxes)).repeat_interleave(boxes.shape[1])
    return RoIAlign(pooling)(maps, measure(maps), boxes.flatten(0, 1), image).permute(
        0, 3, 1, 2
    ), expected


def test_rois_at_the_borders_between_levels_get_torchvisions_level():
    sides = torch.tensor([111.0, 112, 113, 223, 224, 225, 447, 448, 449])
    boxes = sides[None, :, None] * torch.tensor([0, 0, 1, 1])
    maps = [torch.full((1, 1, 512 >> i, 512 >> i), float(i)) for i in range(2, 6)]
    ours, expected = pool_both_ways(maps, boxes, (512, 512))
    assert ours[:, 0, 0, 0].round().tolist() == [2, 3, 3, 3, 4, 4, 4, 5, 5]
    torch.testing.assert_close(ours, expected)


def test_roi_align_on_a_ramp_at_the_maps_edges():
    ramp = torch.arange(16 * 24).view(1, 1, 16, 24) / 100
    boxes = [
        [10, 10, 10.1, 10.1],
        [0, 0, 96, 64],
        [95.5, 0, 96, 64],
        [0, 63.9, 96, 64],
        [96, 64, 96, 64],
    ]
    ours, expected = pool_both_ways([ramp], torch.tensor([boxes]), (64, 96))
    assert (expected == 0).any()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (32, 32), (4, 16), (16,)], ids=str)
@pytest.mark.parametrize(
    ("output_size", "sampling_ratio"), [((7, 7), 2), ((5, 5), 1), ((14, 6), 3)]
)
def test_roi_align_equals_torchvisions(strides, output_size, sampling_ratio):
    torch.manual_seed(0)
    maps = [torch.rand(2, 3, 416 // stride, 608 // stride) for stride in strides]
    boxes = torch.cat([boxes_of(0, 60, 400), boxes_of(1, 60, 900)]).view(2, 1, 60, 4)
    boxes = clip_boxes(boxes, torch.tensor([[416, 608]] * 2))[:, 0]
    ours, expected = pool_both_ways(maps, boxes, (416, 608), output_size, sampling_ratio)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
