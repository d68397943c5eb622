"""Entry point of ``python -m hyperspy_cnmf``."""

from .cli.main import main

if __name__ == "__main__":
    main()
