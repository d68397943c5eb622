"""Figures with calibrated axes and scale bars. Each function returns its matplotlib figure."""

from .comparison import components, denoisers, scans
from .frame_drift import drift
from .phase_maps import phases
from .residual_check import residuals
from .volumes import volume

__all__ = ["components", "denoisers", "drift", "phases", "residuals", "scans", "volume"]
