"""The methods are attached to HyperSpy without an import, and are loaded on first use."""

import inspect
import subprocess
import sys

import hyperspy.api as hs
import pytest

import hyperspy_cnmf


def run_python(code, directory):
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=directory
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "first",
    [
        "import hyperspy.api",
        "import exspy",
        "import hyperspy_cnmf",
        "from hyperspy.signals import Signal1D",
    ],
)
def test_methods_are_attached_in_any_import_order(first, tmp_path):
    run_python(
        f"""{first}
import sys, hyperspy.api as hs
assert "pan_sharpen" in dir(hs.signals.Signal1D([1.0, 2.0]))
assert [m for m in sys.modules if m.startswith("hyperspy_cnmf")] == ["hyperspy_cnmf"]
assert callable(hs.signals.LazySignal1D.pan_sharpen)
""",
        tmp_path,
    )


def test_register_preserves_existing_attributes(monkeypatch):
    monkeypatch.setattr(hs.signals.Signal1D, "pan_sharpen", "somebody else's")
    hyperspy_cnmf.register()
    assert hs.signals.Signal1D.pan_sharpen == "somebody else's"


def test_methods_have_signature_and_docstring():
    method = hs.signals.Signal1D([1.0, 2.0]).pan_sharpen
    assert list(inspect.signature(method).parameters)[:2] == ["hsf", "n_components"]
    assert method.__doc__.startswith("Fuse")
    assert not hasattr(hs.signals.Signal2D, "pan_sharpen")
