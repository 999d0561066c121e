"""Running a model forward only: to score texts, and to check what it writes."""
