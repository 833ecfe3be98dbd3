"""Reports on a network: `summary`, `probe`, `compare`, `diagram` and `step_through`."""
