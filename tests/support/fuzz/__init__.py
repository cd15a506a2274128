"""Every reader of bytes from a peer, as a target for a fuzzer."""
