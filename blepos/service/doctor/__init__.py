"""`blepos doctor`: `collection` observes the inputs, and `diagnosis` derives findings without
I/O.
"""
