"""What a chip makes of a plan: which engine runs each node, what that costs, and the arithmetic of each engine."""
