"""Starting, supervising and stopping worker processes."""
