"""Implements attention over listed blocks of keys, with a file or a folder for each backend."""
