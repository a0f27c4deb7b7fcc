"""What other threads ask of the engine between steps: pause, sleep and weight updates."""
