"""Running a call: its rows' weights, its derivative rules and its back end."""
