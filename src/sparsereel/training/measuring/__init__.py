"""Measures a run as it trains: its held-out loss, its sample videos, and what sparse attention costs it."""
