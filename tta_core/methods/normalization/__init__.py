"""Normalization adaptation: the statistics change and the weights stay (section 3.3)."""
