"""Makes the narrow model that distilling starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from tqdm import tqdm

from frcnn.core.errors import FrcnnError
from frcnn.core.spec import Size
from frcnn.media.images import ImageLike
from frcnn.media.inputs import spread
from frcnn.models.batch_norm import fold_batch_norms
from frcnn.models.build import with_settings
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.freeze import blank_inputs
from frcnn.shrinking.distilling import prepared
from frcnn.shrinking.moments import measure_moments
from frcnn.shrinking.narrowing import narrow
from frcnn.shrinking.proposals import fewest_proposals
from frcnn.shrinking.spaces import find_spaces
from frcnn.sources.checkpoints import under_todays_names
from frcnn.sources.round_trip import as_checkpoint_would_load

_IMAGES_FOR_MOMENTS, _IMAGES_FOR_PROPOSALS = 48, 16


def folded_copy(model: FasterRCNN) -> FasterRCNN:
    """It has no batch norms, and its design says what it was, so a checkpoint can hold it."""
    rebuilt = as_checkpoint_would_load(model)
    if rebuilt is None:
        raise FrcnnError(
            "slim writes a checkpoint, and one cannot describe this model's layers. It can hold "
            "ResNets, ResNeXts and MobileNets with torchvision's heads and box rules. For this "
            "one, frcnn tune can still lower the precision, the input size and the proposals."
        )
    shapes = {name: tuple(x.shape) for name, x in under_todays_names(rebuilt.state_dict()).items()}
    rebuilt.design = replace(
        rebuilt.design, original_shapes=rebuilt.design.original_shapes or shapes
    )
    fold_batch_norms(rebuilt, blank_inputs(rebuilt, 1))
    return rebuilt


def make_student(
    model: FasterRCNN, images: Sequence[ImageLike], budget: float, *, keep_proposals: bool = False
) -> FasterRCNN:
    """`model`, from `folded_copy`, with at most `budget` multiply-adds."""
    device = next(model.parameters()).device

    def some(count: int, what: str) -> Iterator[tuple[Tensor, Size]]:
        for image in tqdm(spread(images, count), what, leave=False, disable=None):
            tensor, size = prepared(image, model.spec.transform)
            yield tensor.to(device), size

    fewer = fewest_proposals(model, some(_IMAGES_FOR_PROPOSALS, "Counting proposals"))
    model = model if keep_proposals else with_settings(model, fewer)
    spaces = find_spaces(model)
    moments = measure_moments(model, spaces, some(_IMAGES_FOR_MOMENTS, "Measuring layers"))
    return narrow(model, spaces, moments, budget)
