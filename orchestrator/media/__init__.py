"""Decodes and encodes sound, images and video, for every front end and every stage.

Callers use `decoding` and `encoding`. Both are quick to import: NumPy, Pillow and
PyAV load when a value needs them.
"""
