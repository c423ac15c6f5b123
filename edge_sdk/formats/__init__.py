"""The number formats in plain NumPy. Every kernel is tested against these definitions."""
