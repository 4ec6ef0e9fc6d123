"""The only code that touches the driver."""
