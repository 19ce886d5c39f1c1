"""Getting from a call to machine code quickly: the dispatcher and the caches."""
