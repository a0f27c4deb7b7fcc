"""Internal. How ranks move tensors. No collective adds, so none can change a bit."""
