"""Checks of a result: residuals, held-out validation, component marks and peak measures."""
