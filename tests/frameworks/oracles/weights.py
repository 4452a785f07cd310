"""Weights for the other frameworks' models. This runs in their environments too, so it needs only
NumPy."""

import re
import zlib

import numpy as np

_GAINS = {
    r"objectness_logits|rpn_cls": 1.5,
    r"anchor_deltas|rpn_reg": 0.3,
    r"cls_score|fc_cls": 1.5,
    r"bbox_pred|fc_reg": 1.0,
    r"mask_head.predictor|conv_logits": 3.0,
    r"fpn|neck": 0.6,
}


def seeded(name, shape, input_range=1.0):
    """The same for a name and a shape on any machine. Values keep about their size through it."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    noise = rng.random(shape, np.float32) * 12**0.5 - 3**0.5
    if len(shape) > 1:
        gain = next((x for pattern, x in _GAINS.items() if re.search(pattern, name)), 2**0.5)
        is_first = re.search(r"(stem|backbone)\.conv1\.weight", name)
        noise -= noise.mean(tuple(range(1, len(shape))), keepdims=True) * (not is_first)
        return noise * np.float32(
            gain / np.prod(shape[1:]) ** 0.5 / (input_range if is_first else 1)
        )
    is_scale = name.endswith(("weight", "running_var"))
    ends_a_block = re.search(r"(conv3\.norm|bn3)\.weight", name)
    return ((1 + 0.1 * noise) * (0.3 if ends_a_block else 1) if is_scale else 0.1 * noise).astype(
        "f4"
    )


def from_torchvision(theirs, shape, weights, names):
    """The tensor for the name `theirs`, or None. `names` pairs patterns with torchvision's names.

    `weights["classes"]` lists the labels to keep.
    """
    name = theirs
    for pattern, replacement in names:
        name = re.sub(pattern, replacement, name)
    if name not in weights:
        return None
    tensor, classes = weights[name], weights["classes"]
    if "cls_score" in name:
        return tensor[[*classes, 0]]
    if "box_predictor.bbox_pred" in name:
        by_class = tensor.reshape(-1, 4, *tensor.shape[1:])
        return by_class[classes[: shape[0] // 4]].reshape(shape)
    return tensor
