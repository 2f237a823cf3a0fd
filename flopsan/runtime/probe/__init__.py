"""The code that runs inside the job.

This package is copied to a folder of its own and imported there as `_flopsan_probe`, so its modules
import one another relatively, and otherwise nothing but torch and the standard library.
"""
