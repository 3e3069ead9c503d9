"""From a graph to TIM-VX: the plan, its tables, and the programs that hold them."""
