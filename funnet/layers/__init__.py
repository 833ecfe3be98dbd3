"""Built-in layers and losses, one family a file, with forward and backward side by side."""
