"""Internal. Settings, requests, step messages and outputs, as msgspec types without torch."""
