"""`tenure run`: a program that lives only while this member leads."""
