"""The entry points that may need the compiler."""
