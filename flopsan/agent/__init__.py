"""The gate (parity, then timing) and the optimize loop."""
