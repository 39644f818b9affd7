"""Files in a bucket or on a web server, and the cache on this machine that they are read through."""
