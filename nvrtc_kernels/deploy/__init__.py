"""Warms a cache before a program is deployed."""
