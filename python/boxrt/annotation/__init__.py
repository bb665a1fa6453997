"""Builds a model-labelled dataset from videos. Inference never imports this."""
