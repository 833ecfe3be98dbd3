"""Predictions, their scores and the mean loss, on any amount of data."""
