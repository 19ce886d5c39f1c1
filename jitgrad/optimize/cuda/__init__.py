"""The passes that shape a program for a GPU."""
