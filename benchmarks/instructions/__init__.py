"""Runs the CUDA kernels' sm_90 machine code on the CPU, checks it and counts what it does."""
