"""Samples in; a timeline and findings out."""
