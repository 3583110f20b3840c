"""Counts what programs compiled for a GPU move, launch and send. Nothing is run or timed."""
