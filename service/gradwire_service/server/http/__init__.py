"""HTTP/1.1 for uvicorn, with bodies read straight into the arrays that they belong in.

uvicorn's own protocol copies each byte of a body five times, which costs more than the update.
"""
