"""Gives each part of our model the form that suits the export's target."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto
from onnxscript import ir
from onnxscript import opset18 as op
from torch import Tensor, nn

from frcnn.core.spec import ModelSpec, Target
from frcnn.models.barrier import FusionBarrier
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import with_fixed_shapes
from frcnn.models.ranking import ParallelRanking
from frcnn.models.roi_heads import Classified, RoIHeads, flat_boxes
from frcnn.models.rpn import Proposals
from frcnn.models.taps import Taps
from frcnn.runtime.graphs.editing import attributes
from frcnn.runtime.graphs.pooling import MOST_PARTS_ON_A_CPU, BinSums, pool_as_chains, pool_in_parts


def lower(model: FasterRCNN) -> FasterRCNN:
    """A copy that gives the same results, and shares the learned layers."""
    spec = model.spec
    lowered = with_fixed_shapes(model) if spec.target == "gpu" else model.copy_sharing_layers()
    heads = lowered.roi_heads
    for pool in heads.pools():
        pool.sum_bins, pool.has_fixed_lists = _SumBinsLater(), True
    heads.rows.skips = True  # For a GPU, `clean_up` undoes that in a way that a CPU can redo.
    if spec.target == "gpu":
        for module in lowered.modules():
            if isinstance(module, FusionBarrier):
                module.active = True
        pixels = max(map(math.prod, spec.input_sizes()))
        cells = pixels * heads.pool.pooling.scales[0] ** 2
        lowered.rpn.rank = ParallelRanking(round(cells * model.rpn.anchors.cell_anchors.shape[1]))
    elif _padding_is_likely(spec):
        heads.__class__ = _RealProposalsOnly
    return lowered


def _padding_is_likely(spec: ModelSpec) -> bool:
    """Where proposals are seldom padding, fixed shapes are worth more than skipping those."""
    few_candidates = spec.levels * spec.level_top_n < 3 * spec.proposals.top_n
    return spec.proposals.score_threshold > 0 or few_candidates


class _SumBinsLater(nn.Module):
    """Leaves a node of our own in the graph, which `expand_pooling` replaces."""

    def forward(self, table: Tensor, y: Taps, x: Taps, paired: bool) -> Tensor:
        boxes, bins_y, taps = y.rows.shape
        bins_x = x.rows.shape[1]
        sums = torch.onnx.ops.symbolic(
            "frcnn::SumBins",
            [table, y.rows, x.rows, y.weights, x.weights],
            {"bins": [bins_y, bins_x], "taps": taps, "paired": int(paired)},
            dtype=torch.float32,
            shape=(boxes, bins_y, bins_x, table.shape[1]),
            version=1,
        )
        return sums.to(table.dtype)


def expand_pooling(model: onnx.ModelProto, target: Target) -> None:
    pools = []
    for node in (node for node in model.graph.node if node.op_type == "SumBins"):
        names = dict(zip(("table", "y", "x", "weight_y", "weight_x"), node.input, strict=True))
        settings = attributes(node)
        settings |= {"bins": tuple(settings["bins"]), "paired": bool(settings["paired"])}
        pools.append(BinSums(**names, sums=node.output[0], **settings))
    if target == "gpu":
        pool_as_chains(model, pools)
    else:
        pool_in_parts(model, pools, MOST_PARTS_ON_A_CPU)
    ours = next(entry for entry in model.opset_import if entry.domain == "frcnn")
    model.opset_import.remove(ours)


class _RealProposalsOnly(RoIHeads):
    """Classifies only the proposals that are not padding."""

    def forward(
        self, features: Sequence[Tensor], grids: Tensor, proposals: Proposals, sizes: Tensor
    ) -> Classified:
        boxes, image = flat_boxes(proposals.boxes)
        # The first always goes through, since engines differ on tensors with no rows.
        valid = proposals.valid.flatten() | (torch.arange(boxes.shape[0]) == 0)
        index = valid.nonzero()[:, 0]
        torch._check(index.shape[0] > 0)
        real = self.classify(features, grids, boxes[index], image[index], sizes)
        whole = (x.new_zeros(boxes.shape[0], *x.shape[1:]).index_put((index,), x) for x in real)
        return Classified(*(x.unflatten(0, proposals.valid.shape) for x in whole))


def _quotient(a: Any, b: Any) -> Any:
    return op.Div(a, b)


def _constant(values: Any, dtype: Any = np.float32) -> Any:
    tensor: Any = ir.tensor(np.array(values, dtype))
    return op.Constant(value=tensor)


def _top_k(scores: Any, count: int) -> Any:
    return op.TopK(scores, _constant([count], np.int64))


def _true_places(flags: Any) -> Any:
    zero, one = _constant(0, np.int64), _constant(1, np.int64)
    return op.Compress(op.Range(zero, op.Squeeze(op.Shape(flags)), one), flags, axis=0)


def _greedy_keep(boxes: Any, scores: Any, threshold: float, count: int) -> Any:
    scores = op.Unsqueeze(scores, _constant([1], np.int64))  # Each list has one class.
    limits = (_constant([count], np.int64), _constant([threshold]), _constant([0]))
    kept = op.NonMaxSuppression(boxes, scores, *limits)
    zeros = op.Expand(_constant(0), op.Shape(scores))
    ones = op.Expand(_constant(1), op.Shape(kept, end=1))
    keep = op.Squeeze(op.ScatterND(zeros, kept, ones), _constant([1], np.int64))
    return op.Cast(keep, to=TensorProto.BOOL)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.frcnn.true_places.default: _true_places,
    torch.ops.frcnn.quotient.default: _quotient,
    torch.ops.frcnn.stable_top_k.default: _top_k,
    torch.ops.frcnn.greedy_keep.default: _greedy_keep,
}
