"""The picture that --plot saves."""

from importlib import import_module
from pathlib import Path
from typing import Any

from gramfit._formula import Model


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
    """Draw the model's own rows, or a sample if it has kept none."""
    from matplotlib import pyplot

    from gramfit import plot

    figure = plot.overview(model, sample)
    try:
        if sample is not None and sample.num_rows < model.nobs:
            figure.suptitle(f"A random sample of {sample.num_rows:,} rows")
        figure.savefig(path)
    finally:
        pyplot.close(figure)
