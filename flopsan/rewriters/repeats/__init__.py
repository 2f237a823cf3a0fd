"""Work that each step repeats to the same end: what it reads, and whether its result can be shared."""
