"""From a low-rank model to endmembers and abundances."""
