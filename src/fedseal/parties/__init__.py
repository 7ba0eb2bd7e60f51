"""One durable server and one durable client, which every driver runs with any scheme."""
