"""`shardline bench`: measures a server through its OpenAI-compatible API."""
