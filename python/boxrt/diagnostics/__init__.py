"""System checks and kernel autotuning: `boxrt doctor` and `boxrt tune`."""
