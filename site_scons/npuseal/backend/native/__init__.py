"""The C++ of the programs that ship, and the pinned compilers that build it."""
