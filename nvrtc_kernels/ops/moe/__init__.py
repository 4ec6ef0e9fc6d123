"""A mixture of experts: a sort, two grouped GEMMs and a weighted sum."""
