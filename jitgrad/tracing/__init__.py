"""From Python to IR: an interpreter of the syntax tree that runs on traced values."""
