"""From a lowered program to source and machine code. A back end states only its differences."""
