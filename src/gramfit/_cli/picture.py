"""The picture that --plot saves."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from gramfit._cli.source import PLACES
from gramfit._formula import Model, plot_rows


def check(path: Path) -> None:
    """Refuse a picture that could not be drawn or saved."""
    import_module("gramfit.plot")  # names its extra if matplotlib is missing
    import matplotlib
    from matplotlib.backend_bases import FigureCanvasBase

    matplotlib.use("Agg")
    if path.suffix.lower()[1:] not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path}: name a picture, such as a .png, .svg or .pdf file")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def save(model: Model, sample: Any, path: Path) -> None:
    """Draw the model's own rows, or a sample with its rows' numbers if it has kept none."""
    from matplotlib import pyplot

    from gramfit import plot

    rows = plot_rows.sample_of(model, sample)
    if sample is not None:
        rows = replace(rows, numbers=sample[PLACES].to_numpy()[rows.numbers])
    figure = plot.overview(model, rows)
    try:
        if sample is not None and sample.num_rows < model.nobs:
            figure.suptitle(f"A random sample of {sample.num_rows:,} rows")
        figure.savefig(path)
    finally:
        pyplot.close(figure)
