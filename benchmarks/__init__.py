"""Speed and memory, always as a ratio within one run. See docs/performance.md."""
