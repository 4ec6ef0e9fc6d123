"""The array libraries that operands come from. None is imported until one of its arrays is seen."""
