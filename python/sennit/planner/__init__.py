"""The planner: its cluster files, how they are measured, and its plans."""
