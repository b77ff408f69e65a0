"""Test-time adaptation."""
