"""Gives each part of our model the form that suits the export's target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode
from torch import Tensor, nn

from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import use_greedy_nms
from frcnn.models.roi_align import WeightedRows
from frcnn.models.roi_heads import RoIHeads, flat_boxes
from frcnn.models.rpn import Proposals


def lower(model: FasterRCNN) -> None:
    """Change `model` in place. It gives the same results afterwards."""
    spec, heads = model.spec, model.roi_heads
    bins_y, bins_x = heads.pool.pooling.output_size
    if spec.target == "gpu":
        heads.pool.weighted_rows = _RowsInParts(bins_y)
        return
    heads.pool.weighted_rows = _RowsInParts(bins_y * bins_x)  # Parts that stay in the cache.
    use_greedy_nms(model)
    # Otherwise padding is rare, and fixed shapes are worth more than skipping it.
    few_candidates = spec.levels * spec.level_top_n < 3 * spec.proposals.top_n
    if spec.proposals.score_threshold > 0 or few_candidates:
        heads.__class__ = _RealProposalsOnly


@torch.library.custom_op("frcnn::weighted_rows", mutates_args=())
def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor, parts: int) -> Tensor:
    return WeightedRows().forward(table, rows, weights)


_weighted_rows.register_fake(lambda table, rows, *_: table.new_empty(rows.shape[0], table.shape[1]))


class _RowsInParts(nn.Module):
    """All the rows at once would be 800 MB an image for ResNet-50."""

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.parts = parts

    def forward(self, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        sums: Tensor = _weighted_rows(table, rows, weights, self.parts)
        return sums


class _RealProposalsOnly(RoIHeads):
    """Classifies only the proposals that are not padding."""

    def forward(
        self, features: Sequence[Tensor], grids: Tensor, proposals: Proposals
    ) -> tuple[Tensor, Tensor]:
        boxes, image = flat_boxes(proposals)
        # The first always goes through, since engines differ on tensors with no rows.
        valid = proposals.valid.flatten() | (torch.arange(boxes.shape[0]) == 0)
        index = valid.nonzero()[:, 0]
        torch._check(index.shape[0] > 0)
        results = self.classify(features, grids, boxes[index], image[index])
        logits, deltas = (
            x.new_zeros(boxes.shape[0], *x.shape[1:]).index_put((index,), x) for x in results
        )
        return logits.unflatten(0, proposals.valid.shape), deltas.unflatten(
            0, proposals.valid.shape
        )


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    # ONNX's integer division truncates already, and the stock translation goes through floats.
    if rounding_mode == "trunc" and x.dtype.is_integer():
        return op.Div(x, op.CastLike(y, x))
    return aten_div_mode(x, y, rounding_mode)


def _constant(values: Any, dtype: Any = np.float32) -> Any:
    tensor: Any = ir.tensor(np.array(values, dtype))
    return op.Constant(value=tensor)


def _top_k(scores: Any, count: int) -> Any:
    return op.TopK(scores, _constant([count], np.int64))


def _gather_and_sum(table: Any, rows: Any, weights: Any, parts: int) -> Any:
    axis = _constant([1], np.int64)
    pieces = [
        op.Split(x, num_outputs=parts) if parts > 1 else [x]
        for x in (rows, op.Unsqueeze(weights, axis))
    ]
    sums = [op.MatMul(w, op.Gather(table, r)) for r, w in zip(*pieces, strict=True)]
    return op.Squeeze(op.Concat(*sums, axis=0), axis)


def pooling_names(graph: onnx.GraphProto) -> list[str]:
    """The table, rows, weights and result of what `_gather_and_sum` made."""
    makers = {name: node for node in graph.node for name in node.output}

    def source(name: str, *through: str) -> str:
        while name in makers and makers[name].op_type in through:
            name = makers[name].input[0]
        return name

    weights, gathered = makers[source("weighted_rows", "Squeeze", "Concat")].input
    table, rows = makers[gathered].input
    return [table, source(rows, "Split"), source(weights, "Split", "Unsqueeze"), "weighted_rows"]


def _greedy_keep(boxes: Any, valid: Any, threshold: float) -> Any:
    count = valid.shape[-1]
    ranks = op.Where(valid, _constant(np.arange(count, 0, -1)), _constant(0))
    limits = (_constant([count], np.int64), _constant([threshold]), _constant([0.5]))
    kept = op.NonMaxSuppression(boxes, ranks, *limits)
    zeros = op.Expand(_constant(0), op.Shape(valid))
    ones = op.Expand(_constant(1), op.Shape(kept, end=1))
    return op.Cast(op.ScatterND(zeros, kept, ones), to=TensorProto.BOOL)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.div.Tensor_mode: _divide,
    torch.ops.frcnn.weighted_rows.default: _gather_and_sum,
    torch.ops.frcnn.top_k.default: _top_k,
    torch.ops.frcnn.greedy_keep.default: _greedy_keep,
}
