"""Runs CUDA source on an NVIDIA GPU, with only the driver and NVRTC."""
