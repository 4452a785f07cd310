"""`frcnn tune`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from frcnn.cli import options
from frcnn.core.files import StrPath
from frcnn.core.outputs import Output, check_outputs
from frcnn.core.settings import as_options, option_name

if TYPE_CHECKING:
    from frcnn.shrinking.tune import Tuning


@click.command("tune")
@click.argument("source")
@options.dataset
@options.output("The ONNX file to write.")
@click.option(
    "--max-ap-drop", type=click.FloatRange(0, 100), default=1, show_default=True, help="In points."
)
@click.option("--target", type=click.Choice(["gpu", "cpu"]), help="[default: gpu if there is one]")
@click.option("--slim", is_flag=True, help="Try slimmed models too. It takes much longer.")
@click.option(
    "--slim-images",
    type=options.PATH,
    multiple=True,
    help="More images to slim on.  [default: the dataset's train split]",
)
@options.plot
@options.force
@options.source
def command(
    source: str,
    dataset: Path,
    split: str | None,
    output: Path,
    max_ap_drop: float,
    target: Any,
    slim: bool,
    slim_images: tuple[Path, ...],
    plot: Path | None,
    force: bool,
    **source_options: Any,
) -> None:
    """Export the fastest variant, on this machine, that loses no more than some AP.

    The chart of AP against latency goes beside the output, unless --plot names another file.
    """
    from frcnn.datasets import load_dataset, split_names
    from frcnn.evaluation.plots import chart_output
    from frcnn.media.inputs import gather_images
    from frcnn.runtime.backends.cuda.driver import gpu_names
    from frcnn.runtime.model_files import onnx_output

    figure = chart_output(plot or output.with_suffix(".png"), force)
    reading = options.reading_from(source_options)
    data = load_dataset(dataset, split, reading)
    slim_on = gather_images(slim_images) if slim or slim_images else None
    if slim_on == [] and "train" in split_names(dataset):
        slim_on = [sample.path for sample in load_dataset(dataset, "train", reading).samples]
    read: list[StrPath] = [*options.files_of(source, source_options), *data.files()]
    check_outputs([onnx_output(output, force), figure], read)
    loaded = options.open_source(source, source_options)
    from frcnn.shrinking.tune import tune

    target = target or ("gpu" if gpu_names() else "cpu")
    result = tune(
        loaded, data, output, max_ap_drop=max_ap_drop, target=target, slim_on=slim_on, force=force
    )
    before, after = result.baseline, result.choice
    click.echo(
        f"Wrote {output}: {after.cost:.1f} {result.unit} against {before.cost:.1f} "
        f"({before.cost / after.cost:.1f}x). "
        f"On {len(after.found)} images that the search did not use, AP is {after.ap:.1f} against "
        f"{before.ap:.1f}, give or take {result.error:.1f}."
    )
    if result.unit != "ms":
        click.echo(
            "There is no GPU here, so nothing was timed: variants were ranked by their "
            "multiply-adds and bytes moved, counted in billions of fp32 multiply-adds (G)."
        )
    if after is before:
        click.echo("No faster variant was safely within the budget: more images would show more.")
    elif 2 * result.error > max_ap_drop:
        click.echo(
            f"The data is too small to tell a loss of {max_ap_drop:g} from none: use more images."
        )

    # A slimmed checkpoint holds all that the source's options said.
    given = dict.fromkeys(source_options) if result.checkpoint else source_options
    words = [
        "frcnn",
        "export",
        str(result.checkpoint or source),
        "-o",
        str(output),
        "--target",
        target,
    ]
    for name in ("arch", "classes", "weights_key"):
        if given[name]:
            words += [option_name(name), given[name]]
    if result.calibration:
        words += ["--calibration", str(result.calibration)]
    overrides = options.overrides_from(given) | after.variant.overrides
    click.echo(f"{shlex.join(words)} --precision {after.variant.precision} {as_options(overrides)}")
    _plot(figure, result, max_ap_drop)


def _plot(output: Output, result: "Tuning", budget: float) -> None:
    from frcnn.evaluation.plots import chart

    with chart(output) as (axes,):
        for precision in dict.fromkeys(trial.variant.precision for trial in result.trials):
            points = [(t.cost, t.ap) for t in result.trials if t.variant.precision == precision]
            axes.scatter(*zip(*points, strict=True), s=12, label=precision)
        chosen = next(t for t in result.trials if t.variant == result.choice.variant)
        axes.scatter(chosen.cost, chosen.ap, s=140, marker="*", color="black", label="chosen")
        floor = result.trials[0].ap - budget
        axes.axhline(floor, color="0.5", linestyle="--", label="budget")
        axes.set(
            xlabel=f"Estimated {result.unit} an image",
            ylabel="AP on the search's images",
            xlim=(0, None),
        )
        axes.set_ylim(floor - max(4 * budget, 2), max(t.ap for t in result.trials) + 0.5)
        axes.legend()
