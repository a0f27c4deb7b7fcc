"""Internal. How ranks move tensors. In exact numerics none is added, so no bit can change."""
