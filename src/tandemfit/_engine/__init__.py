"""The one solver, from rows to a solution. It knows arrays alone: no frames and no printing."""
