"""Decides where each request goes next. It has no sockets, no threads and no clock.

The rest of omni-run uses only `scheduler` (events in), `actions` (out), `interface` (the values in
both), `stats` and `snapshot`. The other modules are the scheduling rules, and share the private
records in `state`.
"""
