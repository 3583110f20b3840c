"""Times and counts jaxloss beside its peers. Run `python -m benchmarks --help`."""
