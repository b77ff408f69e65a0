"""Methods that move the input, or its features, back towards the source."""
