"""Internal, but for what the top-level package exports. Admission, scheduling and outputs."""
