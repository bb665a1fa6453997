"""Trains a Boximator control module. Inference never imports this."""
