"""The network: hivemind's DHT for records, and its libp2p streams for requests and files."""
