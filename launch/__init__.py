"""What must happen before JAX starts."""
