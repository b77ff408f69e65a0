"""Inference adaptation: the classifier or its output changes, with no gradient (section 3.2)."""
