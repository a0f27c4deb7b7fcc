"""From the settings that a user gives to a checked description of the model to serve."""
