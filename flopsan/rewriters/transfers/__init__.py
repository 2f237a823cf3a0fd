"""What the rewrites of copies between host, device and ranks need to know of the source."""
