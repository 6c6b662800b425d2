"""Data that lies in object storage, on the hub or on a web server, through fsspec."""
