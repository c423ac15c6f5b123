"""Loads and runs compiled code. It imports no compiler."""
