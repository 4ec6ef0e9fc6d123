"""Joins the compiler to the driver, for any spec."""
