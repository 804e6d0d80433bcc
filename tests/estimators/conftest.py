from functools import partial

import pytest

from tandemfit import CovarianceRidge, SharedRidge, TandemRegressor

MAKERS = {
    "ridge": SharedRidge,
    "diagonal": CovarianceRidge,
    "full": partial(CovarianceRidge, structure="full"),
    "lines": partial(TandemRegressor, curves=False),
    "default": TandemRegressor,
}


@pytest.fixture(params=MAKERS)
def make(request):
    """Each estimator's constructor, for data with the task in column 0."""
    return partial(MAKERS[request.param], task=0, out_of_range="ignore")
