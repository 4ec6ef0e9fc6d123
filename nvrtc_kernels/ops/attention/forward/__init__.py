"""The forward pass: its kernel families, the choice among them, and its lowering."""
