"""`step_through`: a web page that walks through one pass of a network, forward and then back."""
