"""Settings for the tests and for the examples in the docstrings."""

import logging

import hyperspy.api as hs
import matplotlib.pyplot as plt
import pytest

plt.switch_backend("agg")
hs.preferences.General.show_progressbar = False
logging.getLogger("hyperspy").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
