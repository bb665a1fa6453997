"""Measures how accurately generated objects follow their boxes. Inference never imports this."""
