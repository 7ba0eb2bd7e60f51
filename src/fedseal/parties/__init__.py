"""The durable server and client, which every driver uses."""
