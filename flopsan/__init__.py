"""Find where a whole PyTorch job loses time, fix it, and prove the fix."""

__version__ = "0.1.0"
