"""Run a bundle's programs on any device, and keep evidence of each run."""
