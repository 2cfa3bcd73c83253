"""Planning and execution of sweeps."""
