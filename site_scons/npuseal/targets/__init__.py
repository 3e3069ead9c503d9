"""The boards: what each chip is, what a device of that kind must look like, and the runtimes that it may have."""
