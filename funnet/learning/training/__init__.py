"""`train`: its loop over epochs, its compiled steps, and what feeds them."""
