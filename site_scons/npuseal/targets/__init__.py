"""The boards: what each chip is, and what a device of that kind must look like."""
