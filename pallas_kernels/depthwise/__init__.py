"""Implements the depthwise 3D convolution."""
