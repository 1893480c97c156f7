"""Turns prompts into frames, with a run's newest checkpoint or with a pretrained model."""
