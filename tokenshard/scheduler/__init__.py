"""`EngineCore`: which sequences run in each step, where their state lives, and what they gained."""
