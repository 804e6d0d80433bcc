"""Time one fit in a process of its own, with whichever tandemfit is on its path.

It reads a pickle of the model's name and arguments, X, y and test rows, and prints JSON.
"""

import json
import pickle
import resource
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import tandemfit


def peak_gigabytes():
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's memory, from before the exec
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def timed_fit(name, arguments, X, y):
    start = time.perf_counter()
    model = getattr(tandemfit, name)(**arguments).fit(X, y)
    return time.perf_counter() - start, model


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    small = np.random.default_rng(0).normal(size=(400, 5))
    small[:, 0] = np.arange(400) % 20
    small[:, 4] += small[:, 0] * small[:, 1] / 10
    timed_fit("TandemRegressor", {"task": 0, "curves": "auto"}, small[:, :4], small[:, 4])
    result = {"idle": peak_gigabytes()}
    for path in sys.argv[1:]:
        *job, test = pickle.loads(Path(path).read_bytes())
        result["seconds"], model = timed_fit(*job)
        result["peak"] = peak_gigabytes()
        if test:
            result["error"] = float(np.mean(np.square(model.predict(test[0]) - test[1])))
    print(json.dumps(result))
