"""Requests and replies as they stand in files and in HTTP bodies."""
