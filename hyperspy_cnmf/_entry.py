"""Installed as the package that HyperSpy's extension loader imports."""

import logging

try:
    import hyperspy_cnmf  # noqa: F401
except Exception as error:  # A broken plugin must never stop HyperSpy from loading.
    logging.getLogger("hyperspy_cnmf").warning("hyperspy_cnmf did not load: %r", error)
