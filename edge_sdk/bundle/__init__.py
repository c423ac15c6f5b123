"""The file that a build writes and the runtime loads."""
