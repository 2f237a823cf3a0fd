"""Staging replaces this file with a copy of the module that it names."""

from parity._projections import sketch as sketch
