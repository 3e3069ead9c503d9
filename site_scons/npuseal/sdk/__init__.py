"""Qualify a vendor's package as a compiler. Only `route` ever runs any of it."""
