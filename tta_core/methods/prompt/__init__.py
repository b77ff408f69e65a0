"""Methods that change the text or the tokens which steer a frozen model."""
