"""Makes the demo model's weights: `python -m frcnn.training.demo`.

It trains with torchvision's own losses, so the weights owe nothing to the code they help to test.
"""

import torch
from torchvision.transforms.functional import to_tensor
from tqdm import trange

from frcnn.datasets.scenes import make_scene
from frcnn.sources.demo import WEIGHTS, untrained_demo

STEPS = 2000
BATCH = 4
FIRST_SEED = 1_000_000  # Lower seeds are left for examples and tests.
SIZES = ((256, 341), (256, 256), (252, 448), (341, 256), (300, 400))


def main() -> None:
    torch.manual_seed(0)
    model = untrained_demo().train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.1)
    progress = trange(STEPS)
    for step in progress:
        size = SIZES[step % len(SIZES)]
        scenes = [make_scene(FIRST_SEED + step * BATCH + i, size) for i in range(BATCH)]
        targets = [
            {"boxes": torch.from_numpy(scene.boxes), "labels": torch.from_numpy(scene.labels)}
            for scene in scenes
        ]
        losses = model([to_tensor(scene.image) for scene in scenes], targets)
        loss = torch.stack(list(losses.values())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    weights = model.state_dict()
    torch.save({k: v.half() if v.is_floating_point() else v for k, v in weights.items()}, WEIGHTS)


if __name__ == "__main__":
    main()
