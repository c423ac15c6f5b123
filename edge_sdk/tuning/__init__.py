"""Search for faster schedules."""
