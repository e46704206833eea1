"""HTTP itself: connections, authentication, admission, request bodies and responses."""
