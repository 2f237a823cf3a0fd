"""The command line: a thin front on flopsan.api."""
