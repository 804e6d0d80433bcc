"""Reading a clean CSV, with every check and guess, beside `polars.read_csv`."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import best_of, hardware, print_table
from tandemfit._io.tables.reading import open_table
from tandemfit._text import format_bytes


def write_csv(path: Path, size: float, rows: int = 200_000) -> None:
    """Sales-like rows: a label, a date, a category, 5 counts and 20 measurements."""
    rng = np.random.default_rng(0)
    block = pl.DataFrame(
        {
            "store": np.char.add("store ", rng.integers(10_000, size=rows).astype(str)),
            "date": np.datetime64("2020-01-01") + rng.integers(1_500, size=rows),
            "channel": rng.choice(["shop", "web", "phone"], rows),
            **{f"count{j}": rng.poisson(10**j, rows) for j in range(5)},
            **{f"x{j}": rng.normal(size=rows).round(6) for j in range(20)},
        }
    )
    body = block.write_csv(include_header=False).encode()
    with path.open("wb") as file:
        file.write(block.clear().write_csv().encode())
        while file.tell() < size:
            file.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(hardware("polars"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sales.csv"
        write_csv(path, arguments.gigabytes * 1e9)
        readers = {
            "polars.read_csv": lambda: pl.read_csv(path)["x0"].sum(),
            "tandemfit": lambda: open_table(path).scan(labels=["store"]).read()["x0"].sum(),
        }
        timed = {name: best_of(f, arguments.repeats, budget=60) for name, f in readers.items()}
        peer = timed["polars.read_csv"]
        np.testing.assert_allclose(timed["tandemfit"].result, peer.result)
        print_table(
            [
                {"reader": name, "seconds": run.seconds, "ratio": run.seconds / peer.seconds}
                for name, run in timed.items()
            ],
            f"A CSV file of {format_bytes(path.stat().st_size)}",
        )


if __name__ == "__main__":
    main()
