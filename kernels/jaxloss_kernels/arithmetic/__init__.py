"""What is computed on a tile. Every back end runs these same functions."""
