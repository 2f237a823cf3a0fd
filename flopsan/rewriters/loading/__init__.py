"""What the loader rewrites read: a DataLoader's arguments, and the code that its workers would run."""
