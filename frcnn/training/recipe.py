"""How a run trains. This needs no torch, so that the command's help can show the defaults."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW with a warm-up and a cosine decay. `batch_size` is for each process."""

    epochs: int = 12
    batch_size: int = 2
    learning_rate: float = 3e-4
    flip: bool = True
    seed: int = 0

    def rate(self, step: int, steps: int) -> float:
        warm_up = min((step + 1) / max(min(steps // 10, 500), 1), 1)
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / steps)) / 2
