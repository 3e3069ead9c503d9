"""Seal files into a bundle, and check one again from its bytes."""
