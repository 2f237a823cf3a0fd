"""What `fused-optimizer` reads and writes: the class, the parameters, the switch and the groups."""
