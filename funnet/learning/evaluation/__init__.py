"""Predictions, accuracy and mean loss, on any amount of data."""
