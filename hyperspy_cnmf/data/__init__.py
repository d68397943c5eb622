"""Seeded simulations that also give the truth, for examples, tests and benchmarks."""

from .acquisition import PhaseMap, ScanPair, TiltSeries, phase_map, scan_pair, tilt_series
from .workflows import (
    FrameSeries,
    SimultaneousScans,
    dual_eels,
    eds_with_eels,
    frame_series,
    map_series,
)

__all__ = [
    "FrameSeries",
    "PhaseMap",
    "ScanPair",
    "SimultaneousScans",
    "TiltSeries",
    "dual_eels",
    "eds_with_eels",
    "frame_series",
    "map_series",
    "phase_map",
    "scan_pair",
    "tilt_series",
]
