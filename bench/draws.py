"""Calls to `solve` drawn at random from all that it accepts, to find where gramfit loses."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

import gramfit as gf
from bench.backends import Backend
from bench.contests import Calls, Contest, one_liner, sample
from bench.pipelines import CONTAINERS, converted
from bench.problems import Array, Sizes

COUNT = 200
# A draw past either limit is made again, so that the suite takes minutes.
MOST_CELLS = 2e7  # of X and y
MOST_WORK = 1.5e10  # multiply-adds for the normal equations
MOST_LISTED = 1e5  # cells in a list of lists

LIBRARIES = {"numpy": 0.7, "jax": 0.15, "torch": 0.15}
DTYPES = {"float64": 0.55, "float32": 0.3, "int64": 0.075, "complex128": 0.075}
LAYOUTS = {"C": 0.6, "Fortran": 0.25, "strided": 0.15}
HOLDERS = {"array": 0.76, "pandas": 0.1, "polars": 0.08, "lists": 0.06}
CONDITIONING = {"well": 0.73, "noiseless": 0.06, "correlated": 0.09, "ill": 0.06, "aliased": 0.06}


@dataclass(frozen=True)
class Draw:
    n: int
    p: int
    k: int | None
    batch: int | None
    library: str
    dtype: str
    layout: str
    container: str
    conditioning: str

    def __str__(self) -> str:
        parts = [f"{self.batch:,} fits of " if self.batch else "", f"{self.n:,} × {self.p:,}"]
        parts += [f", {self.k:,} responses"] if self.k else []
        plain = ("float64", "C", "array", "well")
        kinds = (self.dtype, self.layout, self.container, self.conditioning)
        return "".join(parts) + "".join(f", {kind}" for kind in kinds if kind not in plain)


def contests(sizes: Sizes) -> Iterator[Contest]:
    rng = np.random.default_rng(sizes.seed)
    for number in range(min(COUNT, sizes.rows(COUNT, 2))):
        draw = _draw(rng, sizes.scale)
        options: Any = {"effort": 0.1, "facts": {"draw": asdict(draw), "seed": sizes.seed}}
        name, make = f"random-{number:03}", partial(_calls, draw)
        yield Contest(name, ("random",), make, str(draw), None, draw.library, **options)


def _draw(rng: np.random.Generator, scale: float) -> Draw:
    def size(least: float, most: float) -> int:
        return round(math.exp(rng.uniform(math.log(least), math.log(most))))

    def pick(shares: dict[str, float]) -> str:
        return str(rng.choice(list(shares), p=list(shares.values())))

    library, dtype, layout, container, conditioning = map(
        pick, (LIBRARIES, DTYPES, LAYOUTS, HOLDERS, CONDITIONING)
    )
    many_responses, many_fits = rng.random(2) < 0.25
    while True:
        n, p = size(3, 1e7), size(1, 2048)
        k, batch = size(2, 1e4) if many_responses else None, size(2, 1e4) if many_fits else None
        cells = (batch or 1) * (n * p + (n + p) * (k or 1))
        work = (batch or 1) * n * p * (min(n, p) + (k or 1))
        if cells <= MOST_CELLS * scale and work <= MOST_WORK * scale:
            break
    if library != "numpy" and dtype == "int64":  # which their products refuse
        dtype = "float64"
    tabular = library == "numpy" and not (k or batch) and dtype != "complex128"
    if not tabular or (container == "lists" and cells > MOST_LISTED):
        container = "array"
    if library == "jax" or container != "array":
        layout = "C"
    if dtype == "int64" or min(n, p) == 1:
        conditioning = "well"
    return Draw(n, p, k, batch, library, dtype, layout, container, conditioning)


def _data(draw: Draw) -> tuple[Array, Array]:
    shape = (draw.batch, draw.n, draw.p) if draw.batch else (draw.n, draw.p)
    X, y = sample(*shape, k=draw.k, dtype="float64" if draw.dtype == "int64" else draw.dtype)
    if draw.dtype == "int64":
        X, y = (100 * X).astype(np.int64), (100 * y).astype(np.int64)
    elif draw.conditioning == "noiseless":
        y = X @ np.ones((draw.p, draw.k) if draw.k else draw.p, X.dtype) / 3
    elif draw.conditioning == "aliased":
        X[..., -1] = X[..., 0] / 3
    elif draw.conditioning != "well":  # each column is mostly the first
        digits = np.finfo(X.dtype).precision / (5 if draw.conditioning == "correlated" else 2)
        X = X[..., :1] + X * 10.0 ** -float(digits)
    if draw.layout == "Fortran":
        X = np.ascontiguousarray(X.mT).mT
    return (np.repeat(X, 2, axis=-1)[..., ::2] if draw.layout == "strided" else X), y


def _calls(draw: Draw, sizes: Sizes, backend: Backend) -> Calls:
    xp, (X, y) = backend.xp, _data(draw)
    peers: dict[str, Any] = {"one-liner": partial(one_liner, xp)}
    if not draw.batch or draw.library == "torch":  # the others' take one fit
        peers["lstsq"] = lambda X, y: xp.linalg.lstsq(X, y, rcond=None)[0]
    if draw.container == "array":
        given = backend.put(X), backend.put(y)
    else:
        given = CONTAINERS[draw.container](X, y)
        peers = {case: partial(_converting, peer) for case, peer in peers.items()}
    return {case: backend.stage(fit, *given) for case, fit in {"gf": gf.solve, **peers}.items()}


def _converting(peer: Any, X: Any, y: Any) -> Any:
    return peer(converted(X), converted(y))
