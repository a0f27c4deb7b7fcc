"""Internal. Stores what a model predicts for a text, and measures another model against it."""
