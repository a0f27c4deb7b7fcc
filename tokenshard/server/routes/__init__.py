"""One module per family of routes. Each lists its own as `ROUTES`."""
