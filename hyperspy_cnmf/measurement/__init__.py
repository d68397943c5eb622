"""Values derived from a result, with their errors."""
