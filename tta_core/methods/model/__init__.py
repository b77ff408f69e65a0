"""Model adaptation: gradient steps on an unsupervised loss (survey section 3.1)."""
