"""Internal. The HTTP front: `Server` listens, and routes/ says what each path answers."""
