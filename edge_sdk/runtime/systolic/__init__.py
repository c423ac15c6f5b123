"""The simulator of a systolic array: its instructions, their cost, and running them."""
