"""Decodes and encodes sound, images and video, for every front end and every stage.

`decoding` is the way in, and `encoding` the way out. Both are quick to import: NumPy, Pillow and
PyAV load when a value needs them.
"""
