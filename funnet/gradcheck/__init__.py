"""The gradient checker. `check` and `check_gradient` make subjects, and hand them to one engine."""
