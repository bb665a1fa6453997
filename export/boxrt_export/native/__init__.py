"""Native bundles, compiled by AOTInductor for the C library in runtime/."""
