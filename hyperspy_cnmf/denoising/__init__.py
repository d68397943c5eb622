"""Denoisers for spectra and maps with a known noise variance."""
