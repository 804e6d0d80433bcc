"""Simulate growth.csv: 48 seedlings in 8 trays, measured in weeks 0 to 6."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(3)
plant, week = np.divmod(np.arange(48 * 7), 7)
tray, feed = plant // 6, plant % 3
start, rate = rng.multivariate_normal([0, 0], [[1.0, 0.1], [0.1, 0.16]], 48, method="cholesky").T

growth = 2.0 + np.array([0.0, 0.5, 0.1])[feed] + rate[plant]
height = 6 + rng.normal(0, 0.8, 8)[tray] + start[plant] + growth * week
height += rng.normal(0, 0.7, len(week))
infestation = np.exp(0.25 * week - 0.6 * (feed == 2) + rng.normal(0, 0.5, 48)[plant])
budding = week - 4 + 0.8 * (feed == 1) + rng.normal(0, 1, 48)[plant]

rows = pd.DataFrame(
    {
        "plant": [f"P{number + 1:02}" for number in plant],
        "tray": np.array(list("ABCDEFGH"))[tray],
        "feed": np.array(["water", "compost", "seaweed"])[feed],
        "week": week,
        "height": np.where(rng.random(len(week)) < 0.03, np.nan, height).round(1),
        "aphids": rng.negative_binomial(3, 3 / (3 + infestation)),
        "buds": np.where(budding + rng.logistic(size=len(week)) > 0, "yes", "no"),
    }
)
rows.to_csv(Path(__file__).with_name("growth.csv"), index=False)
