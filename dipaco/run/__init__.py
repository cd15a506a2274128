"""What a run is: settings, topology, keys, signed formats and files."""
