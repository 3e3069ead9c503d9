"""What runs the AArch64 programs."""
