import os
import subprocess
import sys
from pathlib import Path

import hyperspy.api as hs
import numpy as np
import pytest
from helpers import get_default_result, get_measured_path, simulate_small_pair

from hyperspy_cnmf import data
from hyperspy_cnmf.cli.main import main
from hyperspy_cnmf.cli.outputs import assign_output_stems


def run_main(*arguments):
    main([str(argument) for argument in arguments])


@pytest.fixture
def scan_path(tmp_path):
    path = tmp_path / "grains.hspy"
    data.phase_map(2, shape=(16, 20), channels=100, counts=100).signal.save(path)
    return path


def test_pair_writes_result_figure_and_report(tmp_path, capsys):
    pair = simulate_small_pair()
    paths = [tmp_path / "fine [1].hspy", tmp_path / "coarse.hspy"]
    pair.hsr.save(paths[0])
    pair.hsf.save(paths[1])
    output = tmp_path / "new"
    run_main(*paths, "-o", output)
    assert np.array_equal(hs.load(output / "pan_sharpened.hspy").data, get_default_result().data)
    assert (output / "pan_sharpened.png").read_bytes().startswith(b"\x89PNG")
    assert "intensity_ratio" in capsys.readouterr().out

    (output / "pan_sharpened.hspy").write_text("previous")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_main(*paths, "-o", output)
    with pytest.raises(SystemExit, match="swapped"):
        run_main(*paths[::-1], "-o", output, "--overwrite")
    assert (output / "pan_sharpened.hspy").read_text() == "previous"


def test_no_files_runs_simulation_under_cp1252(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "hyperspy_cnmf", "-o", tmp_path],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        check=True,
    )
    assert b"simulated" in process.stdout
    assert hs.load(tmp_path / "pan_sharpened.hspy").data.shape == (96, 96, 512)


@pytest.mark.parametrize(
    ("subcommand", "label"), [("denoise", "denoised"), ("cluster", "clusters")]
)
@pytest.mark.parametrize("flags", [[], ["--lazy"]])
def test_batch_continues_past_bad_files(scan_path, tmp_path, subcommand, label, flags):
    bad_paths = [tmp_path / name for name in ("empty.dm4", "corrupt.hspy", "missing.dm3")]
    bad_paths[0].touch()
    bad_paths[1].write_text("not HDF5")
    output = tmp_path / "output"
    with pytest.raises(SystemExit, match="3 of 4 files failed") as raised:
        run_main(subcommand, *bad_paths, scan_path, "-o", output, *flags)
    for path, line in zip(bad_paths, str(raised.value).splitlines()[1:], strict=True):
        assert path.name in line
    suffixes = ["hspy", "png"] + ["csv"] * (subcommand == "cluster")
    assert {p.name for p in output.iterdir()} == {f"grains_{label}.{suffix}" for suffix in suffixes}
    result = hs.load(output / f"grains_{label}.hspy")
    assert result.learning_results.number_of_clusters == (2 if subcommand == "cluster" else None)


def test_signal_range_crops_result(scan_path, tmp_path):
    run_main("denoise", scan_path, "-o", tmp_path, "--signal-range", 500, 600)
    expected = hs.load(scan_path).isig[500.0:600.0]
    assert hs.load(tmp_path / "grains_denoised.hspy").data.shape == expected.data.shape


def test_output_stems_are_distinct():
    names = ["a/x.dm4", "b/x.dm4", "c/a/X.dm4", "a/x.dm3", "x_dm4_a.hspy", "y.dm4"]
    stems = assign_output_stems([Path(name) for name in names])
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert stems[-1] == "y"


def test_input_is_never_overwritten(scan_path, tmp_path):
    other_path = tmp_path / "grains_denoised.hspy"
    other_path.write_bytes(scan_path.read_bytes())
    with pytest.raises(SystemExit, match="also an input"):
        run_main("denoise", scan_path, other_path, "-o", tmp_path, "--overwrite")
    assert other_path.read_bytes() == scan_path.read_bytes()


@pytest.mark.parametrize("exception", [KeyboardInterrupt, OSError])
def test_failed_save_keeps_previous_result(scan_path, tmp_path, monkeypatch, exception):
    def save_partially(self, path):
        path.write_text("partial")
        raise exception

    output = tmp_path / "output"
    output.mkdir()
    (output / "pan_sharpened.hspy").write_text("previous")
    monkeypatch.setattr(hs.signals.BaseSignal, "save", save_partially)
    with pytest.raises(SystemExit) as raised:
        run_main(scan_path, "-o", output, "--overwrite")
    assert raised.value.code
    assert [path.read_text() for path in output.iterdir()] == ["previous"]


def test_unwritable_directory_is_reported_before_loading(tmp_path):
    path = tmp_path / "corrupt.hspy"
    path.write_text("not HDF5")
    with pytest.raises(SystemExit, match="not writable"):
        run_main(path, "-o", path / "output")


def test_signal_index_selects_among_spectrum_images(tmp_path):
    path = get_measured_path("example_velox_EELS_EDS.emd")
    with pytest.raises(SystemExit, match=r"--signal-index: \d+: <EELSSpectrum") as raised:
        run_main(path, "-o", tmp_path)
    index = str(raised.value).split("--signal-index: ")[1].split(":")[0]
    run_main(path, "-o", tmp_path, "--signal-index", index)
    assert hs.load(tmp_path / "pan_sharpened.hspy").data.shape == (16, 20, 2048)


def test_only_spectrum_image_of_file_is_used(tmp_path):
    run_main("denoise", get_measured_path("sparse_TEM.bcf"), "-o", tmp_path)
    assert hs.load(tmp_path / "sparse_TEM_denoised.hspy").data.shape == (64, 64, 2048)
