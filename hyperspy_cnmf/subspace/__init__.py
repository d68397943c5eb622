"""The spectra that span a scan, and each pixel's scores on them."""
