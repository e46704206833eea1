"""Decides where each request goes next. No sockets and no clock."""
