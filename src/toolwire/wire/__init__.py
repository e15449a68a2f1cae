"""Where release 0.1.0 defined its public dataclasses. A checkpoint that holds one names that module."""
