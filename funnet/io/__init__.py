"""Weights and checkpoints as safetensors files, and moving arrays between devices, processes and the disk."""
