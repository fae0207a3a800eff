"""Write data.csv, the synthetic table that answers.R fits. Run it in this folder."""

import numpy as np
import pandas as pd

rng = np.random.default_rng(20)
n = 72
table = pd.DataFrame(
    {
        "x": rng.normal(size=n).round(3),
        "z": rng.uniform(1, 9, n).round(2),
        "age": rng.integers(20, 80, n),
        "big": rng.integers(50_000, 90_000, n),
        "g": rng.permutation(np.resize(list("bca"), n)),
        "h": rng.permutation(np.resize(["up", "down"], n)),
        "k": rng.permutation(np.resize([4, 10, 6, 8], n)),
        "flag": rng.random(n) < 0.4,
        "firm": rng.integers(0, 9, n),
        "w": rng.uniform(0.5, 3, n).round(2),
        "w0": rng.integers(0, 4, n),
        "holes": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n).round(3)),
        "Sepal.Length": rng.normal(5, 1, n).round(1),
        "my var": rng.normal(size=n).round(3),
        "größe": rng.normal(170, 9, n).round(1),
        "print(1)": rng.normal(size=n).round(3),
        "class": rng.normal(size=n).round(3),
    }
)
noise = rng.normal(size=n) * (0.5 + table.z / 6)
table["y"] = (16 + 2 * table.x - 0.4 * table.z + (table.g == "b") + noise).round(3)
table.to_csv("data.csv", index=False)
