"""Retail forecasts with and without prices that are known in advance.

    python -m benchmarks.known_prices

913 store-brand series of orange juice sales, 8 weeks ahead from weeks 136, 144 and 152.
Data: Montgomery 1997; Kilts Center, Chicago Booth; the bayesm R package.
"""

import time
import warnings

import numpy as np
import pandas as pd

from benchmarks.harness import data_dir, hardware, print_table
from tandemfit._errors import TandemfitWarning
from tandemfit.forecast import Forecaster

IDS, HORIZON, ORIGINS = ["store", "brand"], 8, (136, 144, 152)
KNOWN = ["price", "deal", "feat"]


def load():
    sales = pd.read_csv(data_dir() / "orange_juice.csv.gz")
    prices = sales[[f"price{brand}" for brand in range(1, 12)]].to_numpy()
    sales["price"] = np.log(prices[np.arange(len(sales)), sales["brand"] - 1])
    return sales[[*IDS, "week", "logmove", *KNOWN]]


def plan_of(sales):
    """The known columns for every week. A week without a row, never scored, repeats the last."""
    weeks = pd.DataFrame({"week": sales["week"].drop_duplicates().sort_values()})
    plan = sales[IDS].drop_duplicates().merge(weeks, how="cross").merge(sales, how="left")
    plan[KNOWN] = plan.groupby(IDS)[KNOWN].ffill()
    return plan.drop(columns="logmove")


def main():
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware())
    sales, rows = load(), []
    for known in (KNOWN, None):
        future, scored, start = plan_of(sales) if known else None, [], time.process_time()
        for origin in ORIGINS:
            forecaster = Forecaster(
                HORIZON, known=known, id_col=IDS, time_col="week", target_col="logmove"
            ).fit(sales[sales["week"] <= origin])
            scored.append(forecaster.predict(future=future, origin=origin, level=80).merge(sales))
        result = pd.concat(scored)
        truth = result["logmove"]
        rows.append(
            {
                "known": ", ".join(known or ["nothing"]),
                "rows": len(result),
                "mse": ((result["forecast"] - truth) ** 2).mean(),
                "80% covers": truth.between(
                    result["forecast-lo-80"], result["forecast-hi-80"]
                ).mean(),
                "cpu seconds a fit": (time.process_time() - start) / len(ORIGINS),
            }
        )
    print_table(rows, "Orange juice, logarithm of units sold")


if __name__ == "__main__":
    main()
