"""What an AArch64 binary's machine code can call, and with what.

`listing` decodes it, `values` follows registers through one instruction, `flow` does that along every
path, and `calls` gives each call a name, or says that it cannot.
"""
