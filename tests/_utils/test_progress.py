"""The progress bar."""

import time

import numba

from hyperspy_cnmf import data
from hyperspy_cnmf._utils.progress import open_progress_bar


def test_progress_bar_reports_compilation(capsys, monkeypatch):
    monkeypatch.setattr("hyperspy_cnmf._utils.progress.PROGRESS_DELAY_SECONDS", 1e-3)
    with open_progress_bar(True):
        time.sleep(0.15)  # tqdm draws ten times a second at most
        assert numba.njit(lambda x: x + 1)(1) == 2
    assert "Compiling" in capsys.readouterr().err


def test_progress_bar_follows_show_progressbar(capsys, monkeypatch):
    monkeypatch.setattr("hyperspy_cnmf._utils.progress.PROGRESS_DELAY_SECONDS", 1e-3)
    pair = data.scan_pair()
    pair.hsr.pan_sharpen(pair.hsf)
    assert not capsys.readouterr().err
    pair.hsr.pan_sharpen(pair.hsf, show_progressbar=True)
    assert "%|" in capsys.readouterr().err
