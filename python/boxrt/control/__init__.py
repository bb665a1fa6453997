"""Control inputs, method selection, and the family-independent control methods."""
