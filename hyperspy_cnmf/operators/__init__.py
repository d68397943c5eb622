"""Linear operators, each with its adjoint where a solver needs one."""
