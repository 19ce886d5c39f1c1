"""Passes from array programs to fast loop programs. Each maps a program to a new program."""
