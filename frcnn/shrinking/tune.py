"""Finds the fastest variant of a model that stays within a loss of AP."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.core.files import StrPath, atomic_path, check_output, write_bytes
from frcnn.core.spec import ModelSpec, Precision, Target
from frcnn.datasets import Dataset
from frcnn.evaluation.accuracy import average_precision
from frcnn.export.onnx_file import export_onnx
from frcnn.export.passes import int8
from frcnn.models.settings import Settings
from frcnn.runtime.backends.cuda.driver import gpu_count
from frcnn.runtime.model_files import is_engine
from frcnn.shrinking.estimates import Trials, Variant, deployed, latency, with_settings
from frcnn.sources.from_torchvision import from_torchvision

MIN_IMAGES, MOST_IMAGES = 8, 1000
_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
_PROPOSALS = (500, 300, 200, 150, 100, 50, 25)
_PRECISIONS: dict[Target, tuple[Precision, ...]] = {
    "cpu": ("fp32", "int8"),
    "gpu": ("fp32", "fp16", "int8"),
}
_FINALISTS = 4
_RESAMPLES = 24
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A variant's result on some images. In the search, `ms` is an estimate."""

    variant: Variant
    ms: float
    ap: float
    found: list[Detections]


@dataclass(frozen=True)
class Tuning:
    """`baseline` and `choice` are measured on the images that the search did not use.

    `error` is the standard error of the difference between their APs.
    """

    trials: list[Trial]
    baseline: Trial
    choice: Trial
    error: float
    calibration: Path | None


def tune(
    model: Any,
    dataset: Dataset,
    path: StrPath,
    class_names: Sequence[str] | None = None,
    *,
    max_ap_drop: float = 1.0,
    target: Target = "cpu",
) -> Tuning:
    """Search on half of `dataset`, confirm on the other half, and write the winner to `path`."""
    if is_engine(path):
        raise FrcnnError(f"This writes an ONNX file, not {path}.")
    check_output(path, [sample.path for sample in dataset.samples])
    if len(dataset) < MIN_IMAGES:
        raise FrcnnError(f"{len(dataset)} images are too few to tell: tuning needs {MIN_IMAGES}.")
    if target == "gpu":
        gpu_count()
    spec = from_torchvision(model, class_names).spec
    dataset = dataset.for_classes(spec.class_names).split(MOST_IMAGES)[0]
    held_out, search = dataset.split(len(dataset) // 2)
    calibration = int8.spread([sample.path.absolute() for sample in search.samples], 64)
    trials = list(
        _search(Trials(model, search, target, calibration), search, spec, target, max_ap_drop)
    )

    with tempfile.TemporaryDirectory() as folder:

        def confirm(variant: Variant, file: Path) -> Trial:
            log.info("Confirming %s", variant.options())
            images = calibration if variant.precision == "int8" else None
            changed = with_settings(model, variant.settings)
            export_onnx(
                changed,
                file,
                spec.class_names,
                precision=variant.precision,
                target=target,
                calibration=images,
            )
            with deployed(file, target) as detector:
                found = detector.predict_batch([sample.path for sample in held_out.samples])
                ap = average_precision(held_out.samples, found)
                return Trial(variant, latency(detector, held_out), ap, found)

        best = Path(folder, "baseline.onnx")
        choice = baseline = confirm(trials[0].variant, best)
        error, limit = 0.0, 0.0
        for _ in range(_FINALISTS):
            finalist = _fastest_safe(trials, search, max_ap_drop, limit)
            if finalist is None:
                break
            limit = 1.15 * finalist.ms  # Its near twins would fail for the same reason.
            try:
                result = confirm(finalist.variant, file := Path(folder, "finalist.onnx"))
            except FrcnnError as refusal:
                log.info("%s", refusal)
                continue
            if baseline.ap - result.ap <= max_ap_drop and result.ms < baseline.ms:
                choice, best, error = result, file, _standard_error(held_out, baseline, result)
                break
            log.info(
                "It lost %.2f AP on the held-out images, in %.1f ms.",
                baseline.ap - result.ap,
                result.ms,
            )

        listing = None
        with atomic_path(path) as scratch:
            shutil.copyfile(best, scratch)
            if choice.variant.precision == "int8":
                listing = Path(path).with_suffix(".calibration.txt")
                write_bytes(listing, "".join(f"{image}\n" for image in calibration).encode())
    return Tuning(trials, baseline, choice, error, listing)


def _search(
    trials: Trials, data: Dataset, spec: ModelSpec, target: Target, budget: float
) -> Iterator[Trial]:
    """Every variant worth trying. The first is the model as it is."""
    most = spec.proposals.top_n
    counts = [most, *(count for count in _PROPOSALS if count < most)]
    baseline = None
    saved: dict[Precision, float] = {}
    for dropped in range(min(spec.levels - 1, 2) + 1):
        levels = Settings(drop_levels=dropped or None)
        for precision in _PRECISIONS[target]:
            try:
                graph, graph_spec = trials.graph(Variant(precision, levels))
            except FrcnnError:
                if baseline is None:
                    raise
                return
            for step, sizes in enumerate(_sizes(spec)):
                with trials.open(graph, graph_spec, sizes) as detector:
                    ms, results = latency(detector, data), trials.detect(detector, counts)
                if precision not in saved:
                    saved[precision] = _ms_a_proposal(trials, data, precision, ms, counts)
                for count, found in results.items():
                    settings = levels | sizes | Settings(proposals=count if count < most else None)
                    estimate = max(ms - saved[precision] * (most - count), ms * count / most)
                    ap = average_precision(data.samples, found)
                    yield Trial(Variant(precision, settings), estimate, ap, found)
                    if count == most:
                        baseline = ap if baseline is None else baseline
                        loss = baseline - ap
                log.info(
                    "%s: %.1f ms, AP %+.2f", Variant(precision, levels | sizes).options(), ms, -loss
                )
                if loss > 2 * budget:
                    if step == 0 and precision == "fp32":
                        return  # The data needs this level, and fewer can only do worse.
                    break


def _sizes(spec: ModelSpec) -> Iterator[Settings]:
    """The model's own, and then smaller ones whose short side needs no padding."""
    yield Settings()
    short, long, step = (
        spec.transform.min_size,
        spec.transform.max_size,
        spec.transform.size_divisible,
    )
    if short and not spec.transform.fixed_size:
        for side in dict.fromkeys(round(short * scale / step) * step for scale in _SCALES):
            if 64 <= side < short:
                yield Settings(min_size=side, max_size=round(long * side / short))


def _ms_a_proposal(
    trials: Trials, data: Dataset, precision: Precision, ms: float, counts: list[int]
) -> float:
    """What each proposal costs, whatever the input's size. `ms` is the time with all of them."""
    if len(counts) == 1:
        return 0.0
    graph, spec = trials.graph(Variant(precision, Settings(proposals=counts[-1])))
    with trials.open(graph, spec, Settings()) as detector:
        return max(ms - latency(detector, data), 0) / (counts[0] - counts[-1])


def _fastest_safe(
    trials: list[Trial], data: Dataset, budget: float, slower_than: float
) -> Trial | None:
    """The fastest of many trials is partly the luckiest, so its loss must leave room for error."""
    baseline = trials[0]
    for trial in sorted(trials[1:], key=lambda trial: trial.ms):
        loss = baseline.ap - trial.ap
        in_range = slower_than < trial.ms < baseline.ms and loss <= budget
        if in_range and loss + _standard_error(data, baseline, trial) <= budget:
            # A few percent of the time is not worth any AP.
            twins = (t for t in trials if trial.ms <= t.ms <= min(1.07 * trial.ms, baseline.ms))
            return max(twins, key=lambda twin: twin.ap)
    return None


def _standard_error(data: Dataset, a: Trial, b: Trial) -> float:
    """Of the difference in AP, by resampling the images."""
    rng, differences = np.random.default_rng(0), []
    for chosen in rng.integers(len(data), size=(_RESAMPLES, len(data))).tolist():
        samples = [data.samples[i] for i in chosen]
        if any((~sample.ignored).any() for sample in samples):
            first, second = (
                average_precision(samples, [t.found[i] for i in chosen]) for t in (a, b)
            )
            differences.append(first - second)
    return float(np.std(differences))
