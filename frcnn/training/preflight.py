"""What a long run settles before its first step."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from frcnn.core.errors import FrcnnError
from frcnn.datasets.dataset import listed
from frcnn.media.images import check_whole
from frcnn.runtime.backends.base import usable_cores
from frcnn.runtime.backends.choose import parse_device


def choose_device(device: str, local_rank: int | None = None) -> torch.device:
    """Under torchrun, each process takes the GPU of its `local_rank`."""
    index = parse_device(device)
    if index is None or (device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = index if local_rank is None else local_rank
    if index >= torch.cuda.device_count():
        raise FrcnnError(f"PyTorch sees {torch.cuda.device_count()} GPUs, so no cuda:{index}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def refuse_broken_images(paths: Iterable[Path]) -> None:
    """Now, and not hours into the run."""

    def problem(path: Path) -> str | None:
        try:
            check_whole(path)
        except FrcnnError as error:
            return str(error).rstrip(".")
        return None

    with ThreadPoolExecutor(usable_cores()) as pool:
        problems = list(filter(None, pool.map(problem, paths)))
    if problems:
        raise FrcnnError(f"Mend or remove these images first. {listed(problems, 10)}.")
