"""Approve bundles, install them into an image, check what an image holds, and go back."""

DEFAULT_PREFIX = "/opt/npuseal"
