"""The messages between processes, and the codec for the values inside them."""
