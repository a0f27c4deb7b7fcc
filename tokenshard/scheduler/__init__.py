"""Which sequences run in each step, and where their state lives."""
