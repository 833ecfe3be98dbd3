"""The contract: layers, modes, state, paths and errors."""
