"""A small CTC speech recogniser."""
