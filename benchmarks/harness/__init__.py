"""Checking, timing and reporting. Nothing here imports the library: a worker first chooses its checkout."""
