"""What a run of `slim` is asked for. This needs no torch, so that help can show the defaults."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`factor` divides the multiply-adds. With `keep_proposals`, only the layers may shrink."""

    factor: float = 4
    steps: int = 1000
    seed: int = 0
    keep_proposals: bool = False
