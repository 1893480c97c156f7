"""Fuses a function of one token's channels, such as a norm with its modulation, into one pass over memory."""
