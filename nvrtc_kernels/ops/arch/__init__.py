"""What each architecture can do."""
