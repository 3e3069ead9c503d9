"""The runner's four modes, on any device, and what is kept of each run."""
