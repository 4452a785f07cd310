"""Shares a budget of multiply-adds between a model's spaces."""

import math
from collections.abc import Iterable, Iterator, Mapping

from frcnn.core.errors import FrcnnError
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.shrinking.spaces import Space
from frcnn.shrinking.work import work_by_layer


def share_budget(
    model: FasterRCNN, losses: Mapping[Space, Mapping[int, float]], budget: float
) -> dict[Space, int]:
    """A width for each space, from the loss at each of its possible widths.

    It keeps taking the cut that loses least for each multiply-add that it saves.
    """
    full = {name: work.multiply_adds for name, work in work_by_layer(model).items()}
    touching: dict[str, list[Space]] = {name: [] for name in full}
    layers_of = {
        x: [n for n in (*x.writers, *x.readers, *x.depthwise) if n in full] for x in losses
    }
    for space, names in layers_of.items():
        for name in names:
            touching[name].append(space)
    widths = {space: space.width for space in losses}

    def cost(names: Iterable[str]) -> float:
        return sum(full[n] * math.prod(widths[x] / x.width for x in touching[n]) for n in names)

    def changes() -> Iterator[tuple[float, float, Space, int]]:
        """Each width that a space could have, with what that would add to the loss and the cost."""
        for space, now in widths.items():
            each = cost(layers_of[space]) / now
            for width, loss in losses[space].items():
                if width != now and each:
                    yield loss - losses[space][now], each * (width - now), space, width

    while (excess := cost(full) - budget) > 0:
        # Saving more than is needed counts for nothing.
        cuts = [
            (loss / min(-more, excess), x, width) for loss, more, x, width in changes() if more < 0
        ]
        if not cuts:
            raise FrcnnError(
                f"Even at its narrowest, this model needs {cost(full) / budget:.2f} times the "
                f"multiply-adds that the factor allows: ask for a smaller one."
            )
        _, space, width = min(cuts, key=lambda cut: cut[0])
        widths[space] = width
    return widths
