"""Kernels for NVIDIA GPUs, as CUDA source."""
