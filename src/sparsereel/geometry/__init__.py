"""Where tokens sit in the video: their order, their patches and their rotary positions."""
