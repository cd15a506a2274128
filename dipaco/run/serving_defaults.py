"""The defaults of `serve`, for its flags and for the Python API. It imports nothing, so that --help stays quick."""

HOST, PORT = "127.0.0.1", 8000
MAX_TOKENS = 4096
MAX_QUEUE = 16
CACHE_GB = 2.0
REFRESH_SECONDS = 60.0
