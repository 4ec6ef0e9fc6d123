"""Our operators inside other libraries. Each module is imported only on request."""
