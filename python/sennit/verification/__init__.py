"""`sennit verify`: whether this job, as it is launched, matches a single CPU rank."""
