"""GEMMs for a systolic array, and the datapath that simulates it."""
