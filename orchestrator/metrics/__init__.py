"""What a run took: statistics, the timeline and memory."""
