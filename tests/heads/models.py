"""A small Mask R-CNN and Keypoint R-CNN: the demo model, with a head on top.

`python -m tests.heads.models` trains the heads again, with torchvision's own losses.
"""

from pathlib import Path

import torch
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

from frcnn.datasets.scenes import CLASS_NAMES, KEYPOINT_NAMES, make_scene
from frcnn.sources.demo import demo
from frcnn.training.demo import FIRST_SEED, SIZES

STEPS, BATCH, WIDTH = 1200, 2, 32


def _weights(kind):
    return Path(__file__).with_name(f"{kind}.pt")


def _add_head(model, kind):
    if kind == "mask":
        head = MaskRCNNHeads(48, [WIDTH] * 4, 1)
        predictor = MaskRCNNPredictor(WIDTH, WIDTH, len(CLASS_NAMES) + 1)
    else:
        head = KeypointRCNNHeads(48, [WIDTH] * 4)
        predictor = KeypointRCNNPredictor(WIDTH, len(KEYPOINT_NAMES))
    pool = MultiScaleRoIAlign(["0", "1", "2"], 14, 2, canonical_scale=64)
    parts = {f"{kind}_roi_pool": pool, f"{kind}_head": head, f"{kind}_predictor": predictor}
    for name, part in parts.items():
        setattr(model.roi_heads, name, part)
    return torch.nn.ModuleDict(parts)


def with_heads(*kinds):
    """The trained model, with a head of each of the `kinds`: "mask" and "keypoint"."""
    model = demo()
    for kind in kinds:
        _add_head(model, kind).load_state_dict(torch.load(_weights(kind)))
    return model.eval()


def masks():
    return with_heads("mask")


def keypoints():
    return with_heads("keypoint")


def both():
    return with_heads("mask", "keypoint")


def train():
    torch.manual_seed(0)
    model = demo().requires_grad_(False)
    heads = torch.nn.ModuleDict({kind: _add_head(model, kind) for kind in ("mask", "keypoint")})
    model.train().backbone.eval()
    optimizer = torch.optim.AdamW(heads.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, STEPS, pct_start=0.1)
    for step in range(STEPS):
        size = SIZES[step % len(SIZES)]
        scenes = [make_scene(FIRST_SEED + step * BATCH + i, size) for i in range(BATCH)]
        fields = ("boxes", "labels", "masks", "keypoints")
        targets = [{name: torch.from_numpy(getattr(x, name)) for name in fields} for x in scenes]
        losses = model([to_tensor(scene.image) for scene in scenes], targets)
        optimizer.zero_grad()
        (losses["loss_mask"] + losses["loss_keypoint"]).backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(step, {name: round(loss.item(), 3) for name, loss in losses.items()}, flush=True)
    for kind, head in heads.items():
        torch.save(head.half().state_dict(), _weights(kind))


if __name__ == "__main__":
    train()
