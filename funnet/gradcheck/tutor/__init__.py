"""Why a gradient is wrong. The folder above decides whether it is."""
