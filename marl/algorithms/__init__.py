"""Credit assignment: the algorithms that turn groups of scored episodes into weighted training samples."""
