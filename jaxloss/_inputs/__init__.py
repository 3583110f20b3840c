"""From a caller's arguments to one dictionary of inputs, which `table` describes."""
