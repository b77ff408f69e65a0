"""The recipes, each named after the method that it prepares for."""
