"""Joins two results of attention over separate keys."""
