"""Device and backend resolution, and CUDA graphs."""
