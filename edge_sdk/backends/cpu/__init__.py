"""One schedule for every CPU, over the primitives of each instruction set."""
