"""What the families of layers have in common: checks of their input, masks, windows and targets."""
