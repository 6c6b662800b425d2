"""`jaxlm sweep`: a grid of runs in one folder, their ranking, and one report."""
