"""From a graph and a target to an executable."""
