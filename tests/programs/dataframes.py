"""A NumPy and pandas workload whose peak is at its end."""

import numpy as np
import pandas as pd


def load(rows):
    generator = np.random.default_rng(1)
    values = generator.normal(size=(rows, 8))
    keys = generator.integers(0, 1000, rows)
    frame = pd.DataFrame(values, columns=list("abcdefgh"), copy=True)
    frame["key"] = keys
    return values, frame


values, frame = load(600_000)
ordered = frame.sort_values("a")
means = frame.groupby("key").transform("mean")
joined = pd.concat([frame, ordered, frame], ignore_index=True)
products = np.outer(values[:4000, 0], values[:4000, 1])
