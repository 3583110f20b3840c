"""`python -m jaxloss.selfcheck` checks and times the Pallas kernels on the local accelerator."""
