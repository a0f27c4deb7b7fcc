"""The messages between the driver, an engine core and its workers."""
