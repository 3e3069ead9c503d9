"""Qualify a vendor's package as a compiler, without running any of it."""
