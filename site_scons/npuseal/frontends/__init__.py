"""Each way of writing a graph down, translated into a `Graph`."""
