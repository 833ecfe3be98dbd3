"""Weights and checkpoints, as safetensors files."""
