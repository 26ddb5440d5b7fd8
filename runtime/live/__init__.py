"""Answer about a live stream."""
