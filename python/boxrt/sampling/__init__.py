"""The denoising loop and its parts: the runner protocol, solvers, constraints and presets."""
