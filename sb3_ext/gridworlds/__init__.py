"""SB3 on gridworlds: a native `VecEnv`, and pictures of what an agent has learned."""
