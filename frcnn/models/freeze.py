"""Copies of a model for inference: batch norm folded, in fp32 or fp16, and with fixed shapes."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from frcnn.core.contract import graph_inputs
from frcnn.core.spec import MAX_TOP_K, Precision
from frcnn.models.batch_norm import Affine, fold_batch_norms
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.final_nms import BoundedFinalNms
from frcnn.models.nms import FixedRoundsNms
from frcnn.models.ranking import ParallelRanking
from frcnn.models.roi_align import Room

PROPOSAL_NMS_ROUNDS, DETECTION_NMS_ROUNDS, NMS_CANDIDATES, THIN_ROIS = 24, 16, 1024, 128
"""A spec's `nms_bounds` multiplies each of these."""


def freeze(model: FasterRCNN, precision: Precision) -> FasterRCNN:
    """A copy for inference. In fp16 only the learned layers are half: boxes stay float32."""
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    fold_batch_norms(frozen, blank_inputs(frozen, 1))
    heads = frozen.roi_heads
    if all(type(head) is TwoMLPHead for head, _ in heads.stages("box")):
        # Reorder the first layer's columns once, in place of every image's pooled features.
        for head, _ in heads.stages("box"):
            weight = head.get_parameter("fc6.weight")
            columns = weight.view(len(weight), -1, *heads.pool.pooling.output_size)
            weight.copy_(columns.permute(0, 2, 3, 1).flatten(1).clone())
        heads.channels_last = True
    if precision == "fp16":
        for layer in frozen.layers.present().values():
            _to_half(layer)
    frozen.spec = replace(frozen.spec, precision=precision)
    return frozen


def with_fixed_shapes(model: FasterRCNN) -> FasterRCNN:
    """A copy for a GPU, in which no shape depends on the data. It shares the learned layers."""
    fixed, spec = model.copy_sharing_layers(), model.spec
    dtype = torch.float16 if spec.precision == "fp16" else torch.float32
    proposals, detections, times = spec.proposals, spec.detections, spec.nms_bounds
    fixed.rpn.nms = FixedRoundsNms(proposals.nms_threshold, times * PROPOSAL_NMS_ROUNDS, dtype)
    fixed.rpn.rank = ParallelRanking()
    final = FixedRoundsNms(detections.nms_threshold, times * DETECTION_NMS_ROUNDS, dtype)
    fixed.roi_heads.nms = BoundedFinalNms(detections, final, min(times * NMS_CANDIDATES, MAX_TOP_K))
    fixed.roi_heads.rank, fixed.roi_heads.rows.skips = ParallelRanking(), False
    _make_room_for_thin_rois(fixed)
    return fixed


def _make_room_for_thin_rois(model: FasterRCNN) -> None:
    """Only the proposals are so many that most must do without a long list."""
    spec, heads = model.spec, model.roi_heads
    for pool in heads.pools():
        pool.has_fixed_lists = True
    # The host's last run has only the proposals that give the detections, and all must fit.
    thin = max(spec.nms_bounds * THIN_ROIS, spec.detections.top_n)
    if heads.pool.short_list < heads.pool.long_list and thin < spec.proposals.top_n:
        heads.pool.room = Room(spec.proposals.top_n, thin)
        model.spec = replace(spec, thin_rois=thin)
    for pool in heads.pools():
        pool.short_list = pool.short_list if pool.room else pool.long_list


def blank_inputs(model: FasterRCNN, batch: int) -> tuple[Tensor, ...]:
    """Inputs of the usual size, on the model's device."""
    spec, device = model.spec, model.rpn.anchors.cell_anchors.device
    size = spec.typical_input_size()
    image = np.zeros((spec.transform.channels, *size), np.float32)
    inputs = graph_inputs(spec, [(image, size)] * batch)
    return tuple(torch.from_numpy(values).to(device) for values in inputs.values())


def _to_half(layer: nn.Module) -> None:
    for module in layer.modules():
        if not isinstance(module, Affine):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.half()
