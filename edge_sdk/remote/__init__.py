"""Run parts of the SDK on a device: this machine, or a board over SSH."""
